"""Where CuPy is not installed, PyTorch supplies the GPUs.

The `gpu` tests also run in that way, under TESTS_WITHOUT_CUPY=1. These are about the rest.
"""

import textwrap

import pytest

import support

ALONE = "4, torch=True, cupy=False"
HEAD = "import asyncio, numpy, os, pytest, torch, warnings, devicestack as ds\n"


@pytest.fixture
def alone():
    support.need_simulated_torch()

    def run(script, gpus=ALONE, **variables):
        return support.python(HEAD + textwrap.dedent(script), gpus=gpus, **variables)

    return run


def test_gpus_count_for_a_choice_only_after_steer(alone):
    script = """
        def choices():
            return ds.as_device("auto"), ds.num_gpus(), ds.try_gpu(1), len(ds.try_all_gpus())
        with pytest.warns(RuntimeWarning, match=r'steer\\("torch"\\)'), ds.device("auto"):
            print(type(ds.xp.ones(2)).__module__, ds.is_available(), *choices())
        with pytest.raises(ds.DeviceUnavailableError, match=r'steer\\("torch"\\)'):
            ds.check_cuda_available()
        print(*ds.resolve_devices("all"), ds.as_device("cuda"), ds.local_device())
        with ds.steer("torch"):
            print(ds.is_available(), *choices())
        print(ds.num_gpus(), machine.contexts)
    """
    assert alone(script).splitlines() == [
        "numpy False cpu 0 cpu 1",
        "cuda:0 cuda:1 cuda:2 cuda:3 cuda:0 cuda:0",
        "True cuda:0 4 cuda:1 4",
        "0 set()",
    ]


def test_what_needs_cupy_says_so_and_changes_nothing(alone):
    script = """
        model = torch.nn.Linear(1, 1)
        for call in (
            lambda: ds.xp.zeros(1, device=2),
            lambda: ds.gpu(2).xp.scipy.fft.fft([1]),
            lambda: ds.to_gpu([model, numpy.ones(1)], 2),
            lambda: ds.device(2, stream="new").__enter__(),
            lambda: ds.device(1, stream=torch.cuda.Stream()).__enter__(),
            lambda: ds.DevicePool("all", stream="new"),
            lambda: ds.gpu(2).create_context(),
            lambda: ds.DeviceLoader([1], device=2),
        ):
            with ds.device(1):
                with pytest.raises(ds.DeviceUnavailableError, match="needs CuPy.*pip install"):
                    call()
                assert (ds.device_stack(), torch.cuda.current_device()) == ((ds.gpu(1),), 1)
        print(model.weight.device, ds.gpu(1).stream, 0 in machine.contexts)
    """
    assert alone(script) == "cpu None False"


def test_default_gpu_leaves_no_context_on_another(alone):
    script = """
        ds.set_default_device(2)
        async def request(pool):
            async with pool.lease() as device:
                await device.wait()
                return await ds.to_cpu_async(ds.to_device(torch.ones(2)) * 2)
        print(asyncio.run(request(ds.DevicePool([3]))).tolist())
        print(support.in_thread(lambda: torch.ones(1, device="cuda").device))
        print(*ds.map_devices(lambda: torch.ones(1, device="cuda").device, [2, 3]))
        kept = torch.ones(128, device="cuda")
        ds.seed_all(0), ds.empty_cache(), ds.gpu(2).synchronize()
        print(ds.memory_stats().used, ds.device_info(1).name, machine.contexts)
    """
    assert alone(script).splitlines() == [
        "[2.0, 2.0]",
        "cuda:2",
        "cuda:2 cuda:3",
        "512 Simulated GPU {2, 3}",
    ]


@pytest.mark.parametrize("way", ["lease", "async lease", "wait", "map_devices", "pool"])
def test_results_are_safe_on_any_stream(alone, way):
    script = f"""
        def work():
            return torch.zeros(4096, device="cuda") + 7
        def lease():
            with ds.DevicePool([1]).lease():
                return work()
        async def async_lease():
            async with ds.DevicePool([1]).lease():
                return work()
        async def wait():
            with ds.device(1) as device:
                result = work()
                await device.wait()
                return result
        result = {{
            "lease": lease,
            "async lease": lambda: asyncio.run(async_lease()),
            "wait": lambda: asyncio.run(wait()),
            "map_devices": lambda: ds.map_devices(work, [1])[0],
            "pool": lambda: ds.ThreadPoolExecutor(devices=[1]).submit(work).result(),
        }}[{way!r}]()
        with torch.cuda.stream(torch.cuda.Stream(1)):
            print(set(result.tolist()))
    """
    assert alone(script) == "{7.0}"


def test_missing_gpu_is_refused(alone):
    script = """
        for gpu in (4, 257, 2**70):
            with pytest.raises(ds.DeviceUnavailableError, match="has 4 GPUs"), ds.device(gpu):
                pass
        print(machine.contexts)
    """
    assert alone(script) == "set()"


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("ds.resolve_devices('all'), ds.claim_gpu()", "cuda:1"),
        ("torch.ones(1, device='cuda')", "spawn"),
        ("ds.set_default_device(2)", "spawn"),
    ],
)
def test_fork(with_nvml, tmp_path, start, expected):
    support.need_simulated_torch()
    script = f"""
        import os, torch, devicestack as ds
        {start}
        if os.fork() == 0:
            try:
                with ds.device(ds.claim_gpu()):
                    print(torch.empty(1, device="cuda").device, flush=True)
            except ds.DeviceUnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert expected in with_nvml(script, listed=4, gpus=ALONE, DEVICESTACK_CLAIMS_DIR=tmp_path)


def test_broken_cupy_is_reported_and_not_passed_over(alone, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('libcudart is missing')")
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        torch.ones(1, device="cuda")
        with pytest.raises(ds.DeviceUnavailableError, match="libcudart is missing"), ds.device(1):
            pass
        with ds.ThreadPoolExecutor(1) as pool:
            print(pool.submit(ds.get_device).result())
    """
    assert alone(script, gpus="4, torch=True") == "cpu"


def test_numpy_program_never_imports_pytorch(with_nvml):
    support.installed("torch")
    script = """
        import sys, pytest, devicestack as ds
        with pytest.warns(RuntimeWarning, match="CuPy is not installed"), ds.device("auto"):
            print(ds.xp.ones(1), "torch" in sys.modules)
    """
    assert with_nvml(script, gpus=None, without=["cupy"]) == "[1.] False"


def test_machine_with_no_driver():
    script = """
        import sys, pytest, devicestack as ds
        from devicestack._backends.cuda import capture
        capture.DRIVER_LIBRARY = "no-such-library"
        support.gpus.without_nvml()
        with pytest.raises(ds.DeviceUnavailableError, match="no NVIDIA driver"), ds.device(0):
            pass
        print(ds.resolve_devices("all"), "torch" in sys.modules)
    """
    found = support.python("import support\n" + textwrap.dedent(script), without=["cupy"])
    assert found == "[<Device cpu>] False"
