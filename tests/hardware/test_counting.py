import ast

import pytest

import devicestack as ds
from devicestack._backends.cuda import nvml
from support import need, need_simulator, python

UUID = "GPU-ab300000-0000-0000-0000-000000000000"
ON_EIGHT_GPUS = {
    "0": 1,
    "7,0, 3": 3,
    "0,1,2,3,0": 0,
    "0,1,8,2,3": 2,
    "0,2,-1,1": 2,
    "-1": 0,
    "": 0,
    "0,,1": 1,
    "1gpu2,2ampere": 2,
    "NoDevFiles": 0,
    UUID: 1,
    "GPU-ab3": 1,
    "GPU-ab3,GPU-ab5": 2,
    "GPU-ab": 0,  # not unique
    "GPU-ab3,GPU-ff,GPU-ab5": 1,
    f"GPU-ab3,{UUID}": 0,
}
REASON = """
    import devicestack as ds
    try:
        ds.check_cuda_available()
    except ds.DeviceUnavailableError as error:
        print(ds.is_available(), ds.is_available(), ds.try_gpu(), error)
"""


def test_bare_prefix_names_not_even_a_lone_gpu(with_nvml):
    script = "import devicestack as ds; print(ds.num_gpus())"
    assert with_nvml(script, listed=1, gpus=1, CUDA_VISIBLE_DEVICES="GPU-") == "0"


def test_visibility_rules_without_starting_cuda(with_nvml):
    script = f"""
        import ctypes, os, devicestack as ds
        counts = {{None: ds.num_gpus()}}
        for setting in {list(ON_EIGHT_GPUS)}:
            os.environ["CUDA_VISIBLE_DEVICES"] = setting
            counts[setting] = ds.num_gpus()
        users = ctypes.c_int.in_dll(ctypes.CDLL("libnvidia-ml.so.1"), "users").value
        print((counts, machine.initialised, users))
    """
    assert ast.literal_eval(with_nvml(script, NVML_MIG=0)) == ({None: 8, **ON_EIGHT_GPUS}, False, 0)


@pytest.mark.parametrize(
    "variables",
    [
        {"CUDA_VISIBLE_DEVICES": "MIG-ab300000"},
        {"CUDA_VISIBLE_DEVICES": "0,GPU-ab3"},
        {"NVML_MIG": 1},
        {"NVML_FAIL": "nvmlInit_v2", "NVML_STATUS": 18},
        {"NVML_FAIL": "nvmlDeviceGetCount_v2", "NVML_STATUS": 999},
        {"NVML_FAIL": "nvmlDeviceGetHandleByIndex_v2", "NVML_STATUS": 4},
        {"NVML_FAIL": "nvmlDeviceGetUUID", "NVML_STATUS": 15},
        {"NVML_FAIL": "nvmlDeviceGetMigMode", "NVML_STATUS": 15},
    ],
    ids=str,
)
def test_cuda_counts_where_nvml_is_unsure(with_nvml, variables):
    assert with_nvml("import devicestack as ds; print(ds.num_gpus())", gpus=3, **variables) == "3"


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ("ds.gpu(0).use()", "changed from '0,1' to '0,1,2,3' after CUDA had started"),
        ("cupy.cuda.runtime.getDeviceCount()", "probably changed after CUDA had started"),
    ],
)
def test_change_that_came_too_late(with_nvml, start, words):
    script = f"""
        import os, cupy, devicestack as ds
        {start}
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1,2,3"
        try:
            ds.gpu(3).use()
        except ds.DeviceUnavailableError as error:
            print(ds.num_gpus(), error)
    """
    printed = with_nvml(script, gpus=2, CUDA_VISIBLE_DEVICES="0,1")
    assert printed.startswith("2 Cannot use cuda:3")
    assert words in printed


def test_hidden_gpus_can_still_be_shown(with_nvml):
    script = REASON + "    import os; del os.environ['CUDA_VISIBLE_DEVICES']; print(ds.num_gpus())"
    reason, count = with_nvml(script, CUDA_VISIBLE_DEVICES="-1").splitlines()
    assert "CUDA_VISIBLE_DEVICES='-1' hides every GPU" in reason
    assert count == "8"


def test_no_driver():
    need("cupy")
    if python("import cupy; print(cupy.cuda.runtime.driverGetVersion())") != "0":
        pytest.skip("this machine has a driver")
    script = REASON + (
        "    import pytest\n"
        "    for call in (ds.gpu().use, ds.current_gpu, ds.gpu().create_context):\n"
        "        pytest.raises(ds.DeviceUnavailableError, call).match('no NVIDIA driver')\n"
        "    print(ds.local_device(), ds.xp.zeros(1), ds.ThreadPoolExecutor().submit(int).result())"
    )
    reason, rest = python(script).splitlines()
    assert reason.startswith("False False cpu Cannot use cuda:0: no NVIDIA driver was found")
    assert rest == "cpu [0.] 0"


def test_old_driver():
    need_simulator()
    script = """
    from simgpu import Machine
    def refuse(self):
        raise self._error(35)
    Machine.driverGetVersion, Machine.getDeviceCount = lambda self: 11040, refuse
    import support; support.simulate()"""
    assert "too old. It supports CUDA 11.4" in python(script + REASON)


def test_gpu_too_full_for_a_context():
    need_simulator()
    script = """
        import pytest, support, devicestack as ds
        from simgpu import Machine
        def refuse(self, gpu):
            raise self._error(2)
        Machine.setDevice = refuse
        support.simulate()
        print(pytest.raises(ds.DeviceUnavailableError, ds.gpu(1).use).value, ds.get_device())
    """
    printed = python(script)
    assert "no memory left for a context" in printed
    assert printed.endswith(" cpu")


def test_driver_without_a_gpu():
    assert "the driver found no GPU" in python(REASON, gpus=0, CUDA_VISIBLE_DEVICES=None)


def test_broken_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise OSError('libcudart is missing')")
    printed = python(f"\n    import sys; sys.path.insert(0, {str(tmp_path)!r})" + REASON)
    assert "fails to import (OSError: libcudart is missing)" in printed


def test_gpus_without_cupy_are_not_usable_and_not_ignored(with_nvml):
    script = """
        import pytest, devicestack as ds
        pytest.raises(ds.DeviceUnavailableError, ds.local_device).match("CuPy is not installed")
        print(ds.num_gpus())
    """
    assert with_nvml(script, gpus=None, without=["cupy"]) == "0"


FALLBACKS = """
    import warnings, devicestack as ds
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", DeprecationWarning)  # CuPy's import may give one
        assert (ds.num_gpus(), ds.is_available(), len(heard)) == (0, False, 0)
        found = {}, ds.try_gpu(), ds.as_device("auto"), *ds.try_all_gpus()
    assert set(found) == {{ds.cpu()}}
    for each in heard:
        print(each.filename, each.message)
"""


@pytest.mark.parametrize(
    "first", ["ds.try_gpu()", "ds.resolve_devices()[0]", "ds.device('auto')(ds.get_device)()"]
)
def test_falling_back_past_gpus_warns_once(with_nvml, first):
    (warning,) = with_nvml(FALLBACKS.format(first), gpus=None, without=["cupy"]).splitlines()
    assert warning.startswith("<string> This machine has a GPU")
    assert "pip install 'cupy-cuda12x" in warning


@pytest.mark.parametrize("machine", [{"listed": 0}, {"CUDA_VISIBLE_DEVICES": ""}], ids=str)
def test_no_warning_where_no_gpu_is_shown(with_nvml, machine):
    assert with_nvml(FALLBACKS.format("ds.cpu()"), gpus=None, without=["cupy"], **machine) == ""


def test_nvml_without_libcuda(with_nvml):
    script = """
    import simgpu, support
    simgpu.Machine.driverGetVersion = lambda self: 0
    support.simulate(0, hide_nvml=False)"""
    missing = {"NVML_FAIL": "nvmlSystemGetCudaDriverVersion_v2", "NVML_STATUS": 12}
    printed = with_nvml(script + FALLBACKS.format("ds.cpu()") + REASON, gpus=None, **missing)
    warning, reason = printed.splitlines()
    assert reason.startswith("False False cpu Cannot use cuda:0: nvidia-smi works, but")
    assert "NVIDIA_DRIVER_CAPABILITIES=compute" in warning


def test_default_and_automatic_lists(virtual):
    assert ds.resolve_devices("auto") == [ds.gpu(0)]
    with ds.device(2):
        assert (len(ds.resolve_devices(None)), ds.resolve_devices("auto")) == (4, [ds.gpu(2)])


def test_questions(gpus):
    assert (ds.is_available(), ds.check_cuda_available()) == (True, None)
    assert ds.try_all_gpus() == ds.resolve_devices() == [ds.gpu(i) for i in range(gpus.count)]
    assert (ds.try_gpu(), ds.try_gpu(gpus.count)) == (ds.gpu(0), ds.cpu())
    assert ds.device_info("cpu").compute_capability is None
    if gpus.kind != "virtual":
        info, raw = ds.device_info(gpus[1]), gpus.module.cuda.Device(gpus[1])
        assert "{}{}".format(*info.compute_capability) == raw.compute_capability
        assert (info.total_memory, bool(info.name)) == (raw.mem_info[1], True)
    with pytest.raises(ds.DeviceUnavailableError):
        ds.device_info(64)


def test_resolve_devices(virtual):
    assert (
        ds.resolve_devices(num_gpus=2)
        == ds.resolve_devices([0, "cuda:1"])
        == [ds.gpu(0), ds.gpu(1)]
    )
    assert ds.resolve_devices(num_gpus=0) == [ds.cpu()]
    for bad in ({"devices": [0], "num_gpus": 1}, {"devices": []}, {"devices": [1, "cuda:1"]}):
        with pytest.raises(ValueError, match="devices"):
            ds.resolve_devices(**bad)
    for missing in ({"num_gpus": 5}, {"devices": [4]}):
        with pytest.raises(ds.DeviceUnavailableError):
            ds.resolve_devices(**missing)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "setting",
    [
        *"0|0,0|0,99,0|-1||0,|0,-1| 0|0x|00|+0|x|1,0".split("|"),
        *"{uuid}|{short}|{shortest}|GPU-|{uuid},{short}|0,{uuid}".split("|"),
    ],
)
def test_our_count_is_cudas_own(setting):
    if nvml.inventory() is None:
        pytest.skip("NVML is missing")
    uuid = nvml.inventory().uuids[0]
    script = """
        import cupy, devicestack as ds
        ours = ds.num_gpus()
        try:
            print(ours, cupy.cuda.runtime.getDeviceCount())
        except cupy.cuda.runtime.CUDARuntimeError:
            print(ours, 0)
    """
    visible = setting.format(uuid=uuid, short=uuid[:12], shortest=uuid[:5])
    ours, cudas = python(script, CUDA_VISIBLE_DEVICES=visible).split()
    assert ours == cudas


def test_cuda_counts_under_mps(with_nvml, tmp_path):
    script = "import devicestack as ds; print(ds.num_gpus())"
    assert with_nvml(script, gpus=2, CUDA_MPS_PIPE_DIRECTORY=tmp_path) == "2"


def test_cuda_refuses_although_nvml_lists_gpus(with_nvml):
    script = """
        import pytest, support, devicestack as ds
        from simgpu import Machine
        def refuse(self, call):
            raise self._error(802)
        Machine._start = refuse
        support.simulate(8, hide_nvml=False)
        print(ds.is_available(), pytest.raises(ds.DeviceUnavailableError, ds.gpu(0).use).value)
        pytest.raises(ds.DeviceUnavailableError, ds.local_device)
        print(ds.is_available())
    """
    reason, after = with_nvml(script, gpus=None).splitlines()
    assert (reason[:4], "Fabric Manager" in reason, after) == ("True", True, "False")
