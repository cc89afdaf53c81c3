import json

import pytest

import devicestack as ds
from devicestack._cli.main import main
from support import python

RUN = """
    import runpy, sys
    sys.argv[1:] = {}
    try:
        runpy.run_module("devicestack", run_name="__main__")
    except SystemExit as end:
        print("status", end.code)
"""


def test_every_device_is_checked(gpus, capsys, monkeypatch):
    for name, value in {"LOCAL_RANK": "1", "RANK": "5", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    assert main(["--json", *["--no-kernels"] * (not gpus.has_kernels)]) == 0
    report = json.loads(capsys.readouterr().out)
    names = {"cpu", *(f"cuda:{gpu}" for gpu in range(gpus.count))}
    assert {each["device"] for each in report["devices"]} == names
    assert {each["landed"] for each in report["checks"]} == names
    assert report["launcher"] == {"name": "torchrun", "local_rank": 1, "rank": 5, "size": 8}
    gaps = ["kernels, because of --no-kernels."] * (not gpus.has_kernels)
    assert (report["virtual"], report["not_checked"]) == (gpus.kind == "virtual", gaps)
    if gpus.kind != "virtual":
        libraries = {*["CuPy"] * gpus.has_arrays, *["PyTorch"] * (gpus.torch is not None)}
        assert {each["library"] for each in report["checks"]} - {"JAX"} == libraries
        assert all(set(each["usable_by"]) - {"JAX"} == libraries for each in report["devices"][1:])
        tried = [each for each in report["kernels"] if each["library"] != "JAX"]
        assert len(tried) == gpus.count * len(libraries) * gpus.has_kernels
        assert "CUDA" in report["versions"]["driver"]
        assert report["versions"]["CuPy"] == (gpus.module.__version__ if gpus.has_arrays else None)


def test_healthy_machine_takes_one_screen(gpus, capsys):
    assert main(["--no-kernels"]) == 0
    assert len(capsys.readouterr().out.splitlines()) <= 16 + gpus.count


def test_kernel_that_cannot_run_exits_1_with_the_fix(simulated, capsys, monkeypatch):
    monkeypatch.setattr(simulated.machine, "launch", None)  # as if no kernel suited these GPUs
    assert main([]) == 1
    printed = capsys.readouterr().out
    assert ("FAILED: 4 of 29 checks" in printed, "cupy-cuda12x[ctk]" in printed) == (True, True)


def test_free_memory_is_shown(capsys):
    with ds.testing.virtual_gpus(1, memory=3 << 30):
        assert main([]) == 0
    assert "3.0 GiB free" in capsys.readouterr().out


def test_wrong_placement_exits_1(capsys, monkeypatch):
    monkeypatch.setenv("DEVICESTACK_HOOKS", "0")
    assert main(["--virtual", "4"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [[], ["--virtual", "2"]])
def test_without_numpy_and_cupy(arguments):
    printed = python(RUN.format(arguments), without=["numpy", "cupy"])
    assert printed.endswith("checks passed.\nstatus 0")
    assert "Not checked: real arrays, because NumPy is not installed" in printed
    assert ("cuda:1 (virtual)" if arguments else "CuPy is not installed") in printed


def test_bad_input_exits_2(capsys, monkeypatch):
    with pytest.raises(SystemExit, match="2"):
        main(["--virtual", "-1"])
    monkeypatch.setenv("LOCAL_RANK", "x")
    assert main(["--virtual", "1"]) == 2
    assert "LOCAL_RANK='x'" in capsys.readouterr().err
