"""docs/examples/serve_torch.py, which checks its own answers against the CPU's."""

import re

import pytest

from support import ROOT, installed, python


def serve(run, *arguments, **options):
    script = f"""
        import runpy, sys
        sys.argv[1:] = {arguments!r}
        runpy.run_path({str(ROOT / "docs/examples/serve_torch.py")!r}, run_name="__main__")
    """
    printed = run(script, **options)
    assert "All 24 answers match" in printed
    return re.findall(r"^(\S+) .*served", printed, re.M)


def test_on_virtual_gpus_and_on_the_cpu():
    installed("torch")
    assert serve(python, "--virtual", "3") == ["cuda:0", "cuda:1", "cuda:2"]
    assert serve(python, CUDA_VISIBLE_DEVICES="") == ["cpu"]


@pytest.mark.gpu
@pytest.mark.parametrize("without_cupy", ["", "1"])
def test_on_gpus(real, torch_cuda, without_cupy):
    served = serve(real.python, TESTS_WITHOUT_CUPY=without_cupy)
    assert served == [f"cuda:{gpu}" for gpu in range(real.count)]
