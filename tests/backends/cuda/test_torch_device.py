"""PyTorch's current device follows every scope, on simulated GPUs, with CuPy and without it.

PyTorch defers a switch only to a GPU that has no context. So the cases in `torch_device_cases` run
in a process of their own, each on a new thread of a machine that has forgotten its contexts.
"""

import subprocess
import sys
from pathlib import Path

import pytest

import support


@pytest.mark.parametrize("plain", ["0", "1"])
@pytest.mark.parametrize("without_cupy", ["", "1"])
def test_cases(without_cupy, plain):
    support.need_simulated_torch()
    cases = Path(__file__).with_name("torch_device_cases.py")
    variables = support.environment(
        TESTS_REHEARSE=4, TESTS_WITHOUT_CUPY=without_cupy, DEVICESTACK_PLAIN=plain
    )
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider", cases]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout + done.stderr


def test_scopes_neither_import_nor_start_pytorch():
    support.need_simulated_torch()
    script = """
        import sys, devicestack as ds
        with ds.device(1), ds.ThreadPoolExecutor(1) as pool:
            pool.submit(ds.xp.empty, 1).result()
        print("torch" in sys.modules)
    """
    assert support.python(script, gpus=2) == "False"
    script = """
        import torch, devicestack as ds
        with ds.steer("torch"), ds.device(1):
            print(torch.cuda.is_initialized(), torch.empty(1, device="cuda").device)
        print(torch.cuda.current_device())
    """
    assert support.python(script, gpus="2, torch=True") == "False cuda:1\n0"


def test_thread_gets_a_gpu_that_only_pytorch_has_chosen():
    support.need_simulated_torch()
    script = """
        import torch, devicestack as ds
        torch.cuda.set_device(2)
        with ds.ThreadPoolExecutor(1) as pool:
            print(pool.submit(torch.empty, 1, device="cuda").result().device, machine.contexts)
    """
    assert support.python(script, gpus="4, torch=True") == "cuda:2 {2}"
