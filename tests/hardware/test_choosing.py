"""Device lists as people type them, and the GPU that has room."""

import tomllib

import pytest

import devicestack as ds
from support import ROOT, python

TYPED = {
    "0,1": [0, 1],
    " 0, 1,": [0, 1],
    "[0, 1]": [0, 1],
    "(1,)": [1],
    "['cuda:0', 'cpu']": [0, -1],
    '"3;1"': [3, 1],
    "CUDA : 0 gpu:1": [0, 1],
    "0\n1\r\n": [0, 1],
    "0-3": [0, 1, 2, 3],
    "0 - 1, 3": [0, 1, 3],
    "cuda:1-2": [1, 2],
    " All ": [0, 1, 2, 3],
    "2": [2],
    "-1": [-1],
    "0,-1": [0, -1],
    "/device:GPU:1": [1],
}


@pytest.mark.parametrize(("text", "ids"), TYPED.items())
def test_text(virtual, text, ids):
    assert [each.id for each in ds.resolve_devices(text)] == ids
    assert ds.resolve_devices([text]) == ds.map_devices(ds.get_device, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("[]", "empty"),
        ("0,,1", "empty entry"),
        ("3-1", "must rise"),
        ("0-999999999", "must rise"),
        ("0,0", "twice"),
        ("0,cdua:1", "Did you mean 'cuda:1'"),
        ("cuda 1", "cuda:1"),
        ("[0, 1", "Lists look like"),
        ("0.1", "Lists look like"),
        ("0," * 600, "over 1,024"),
    ],
)
def test_bad_text(virtual, text, words):
    with pytest.raises(ValueError, match=words):
        ds.resolve_devices(text)


def test_long_list_fails_at_the_first_missing_gpu(virtual):
    numbers = iter(range(10**7))
    with pytest.raises(ds.DeviceUnavailableError, match="cuda:4"):
        ds.resolve_devices(numbers)
    assert next(numbers) == 5


ASK = """
    import pytest, devicestack as ds
    print([ds.memory_info(n).free for n in range(ds.num_gpus())], ds.emptiest_gpu())
    print(pytest.raises(ds.DeviceUnavailableError, ds.emptiest_gpu, "0,1", min_free=8e9).value)
    print(machine.contexts)
"""


def test_nvml_numbers_the_gpus_otherwise(with_nvml):
    # NVML's GPU n has 1000 * (n + 1) bytes free, and is CUDA's GPU 3 - n.
    free, refusal, contexts = with_nvml(ASK, listed=4, gpus=4).splitlines()
    assert (free, contexts) == ("[4000, 3000, 2000, 1000] cuda:0", "set()")
    assert "cuda:0 has 4,000, cuda:1 has 3,000" in refusal


def test_under_cuda_visible_devices(with_nvml):
    script = "\n    machine.bus_order[:] = [2, 0]" + ASK
    printed = with_nvml(script, listed=4, gpus=2, CUDA_VISIBLE_DEVICES="2,0").splitlines()
    assert (printed[0], printed[2]) == ("[2000, 4000] cuda:1", "set()")


@pytest.mark.parametrize(
    "variables",
    [
        {"NVML_MIG": 1},
        *({"NVML_FAIL": c, "NVML_STATUS": 3} for c in ("nvmlInit_v2", "nvmlDeviceGetMemoryInfo")),
    ],
    ids=str,
)
def test_where_nvml_cannot_answer_it_says_so(with_nvml, variables):
    script = """
        import pytest, devicestack as ds
        pytest.raises(ds.DeviceUnavailableError, ds.emptiest_gpu).match("NVML cannot tell")
        print(machine.contexts)
    """
    assert with_nvml(script, listed=2, gpus=2, **variables) == "set()"


def test_virtual_gpus_answer():
    with ds.testing.virtual_gpus(3, memory=100):
        held = ds.gpu(0).xp.zeros(1)
        assert (ds.emptiest_gpu().id, ds.emptiest_gpu([2, 1]).id, ds.memory_info().free) == (
            1,
            1,
            92,
        )
        assert ds.emptiest_gpu([held.device], min_free=92).id == 0
        with pytest.raises(ds.InvalidDeviceError, match="CPU"):
            ds.memory_info("cpu")
    with ds.testing.virtual_gpus(0), pytest.raises(ds.DeviceUnavailableError):
        ds.emptiest_gpu()


@pytest.mark.gpu
def test_real_free_memory_is_cudas(real):
    real.need_hardware("NVML")
    real.need_cupy()
    script = """
        import cupy, devicestack as ds
        ours, context = ds.memory_info(0), cupy.cuda.driver.ctxGetCurrent()
        print(context, 0.9 < cupy.cuda.Device(0).mem_info[1] / ours.total <= 1, ours.free > 0)
    """
    assert python(script) == "0 True True"


def test_gpu_extras_bring_a_compiler():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    assert all("[ctk]" in extras[name][0] for name in ("cuda12", "cuda13"))
