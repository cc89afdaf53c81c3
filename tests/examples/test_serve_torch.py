"""docs/examples/serve_torch.py, which checks its own answers against the CPU's."""

import re
import subprocess
import sys

import pytest

from support import ROOT, environment, installed


def serve(*arguments, **variables):
    command = [sys.executable, ROOT / "docs" / "examples" / "serve_torch.py", *arguments]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "All 24 answers match" in done.stdout
    return re.findall(r"^(\S+) .*served", done.stdout, re.M)


def test_on_virtual_gpus_and_on_the_cpu():
    installed("torch")
    assert serve("--virtual", "3") == ["cuda:0", "cuda:1", "cuda:2"]
    assert serve(CUDA_VISIBLE_DEVICES="") == ["cpu"]


@pytest.mark.gpu
def test_on_real_gpus(real):
    real.need_kernels()
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch's build for CUDA")
    assert set(serve()) == {f"cuda:{gpu}" for gpu in range(real.count)}
