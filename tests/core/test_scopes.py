import contextlib
import contextvars
import gc
import threading
import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import devicestack as ds
from devicestack._core import stack
from support import WAIT, in_thread, python


def test_nesting(gpus):
    with ds.device(gpus[1]) as outer:
        assert gpus.both() == (gpus[1], gpus[1])
        with ds.device("cpu"):
            assert gpus.both() == (-1, gpus[1])
            with ds.gpu(gpus[2]) as inner:
                assert gpus.both() == (gpus[2], gpus[2])
                assert ds.device_stack() == (outer, ds.cpu(), inner)
        assert gpus.both() == (gpus[1], gpus[1])
    assert gpus.both() == (-1, 0)
    assert ds.device_stack() == ()


def test_exception_restores(gpus):
    with pytest.raises(KeyError), ds.device(gpus[1]), ds.device("cpu"):
        raise KeyError
    assert gpus.both() == (-1, 0)


@pytest.mark.parametrize("missing", [64, 2**40])
def test_missing_gpu_raises_at_entry_and_changes_nothing(gpus, missing):
    scope = ds.device(missing)
    with ds.device(gpus[1]):
        with pytest.raises(ds.DeviceUnavailableError, match=rf"cuda:{missing}.*has {gpus.count} "):
            scope.__enter__()
        assert gpus.both() == (gpus[1], gpus[1])
        assert len(ds.device_stack()) == 1


def test_exit_restores_what_cuda_really_had(gpus):
    gpus.set_raw(gpus[1])
    with ds.device(gpus[2]):
        assert ds.current_gpu().id == gpus[2]
    assert gpus.landed() == gpus[1]
    with ds.device(gpus[1]):
        gpus.set_raw(gpus[3])
    assert gpus.landed() == gpus[1]


def test_threads_share_one_scope_object(gpus):
    scope, inside = ds.device(gpus[1]), threading.Barrier(2, timeout=WAIT)

    def work(home):
        gpus.set_raw(home)
        with scope, scope:
            inside.wait()
            during = gpus.both()
            inside.wait()
        return during, gpus.landed()

    with ds.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, [0, gpus[2]]))
    assert results == [((gpus[1], gpus[1]), 0), ((gpus[1], gpus[1]), gpus[2])]


def test_gpu_0_is_bound_on_a_fresh_thread(cupy_gpus):
    context = cupy_gpus.module.cuda.driver.ctxGetCurrent

    def work():
        before = context()
        with ds.device(0):
            return before, context() != 0

    assert in_thread(work) == (0, True)


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("fresh", [False, True])
def test_no_more_runtime_calls_than_cupy(simulated, gpu, fresh):
    def calls(make):
        before = simulated.machine.calls.total()
        with make(gpu):
            pass
        return simulated.machine.calls.total() - before

    count = (lambda make: in_thread(calls, make)) if fresh else calls
    assert 0 < count(ds.device) <= count(simulated.module.cuda.Device)


def test_create_context_is_raw_and_per_thread(gpus):
    device = ds.gpu(gpus[1])
    mine = device.create_context()
    assert in_thread(device.create_context) is not mine
    with mine:
        assert gpus.both() == (-1, gpus[1])
    with ds.cpu().create_context():
        assert gpus.both() == (-1, 0)


def test_synchronize_waits_and_leaves_the_thread(simulated):
    ran = []
    with ds.device(2):
        stream = simulated.module.cuda.Stream(non_blocking=True)
        stream.launch_host_func(ran.append, 1)
    ds.cpu().synchronize()
    assert not ran
    ds.gpu(2).synchronize()
    assert (ran, simulated.landed()) == ([1], 0)


@pytest.mark.parametrize("specifier", ["cpu", 1])
def test_100_000_nested_scopes_work_and_are_freed(virtual, specifier):
    def nest(close):
        scopes = [ds.device(specifier) for _ in range(100_000)]
        for scope in scopes:
            scope.__enter__()
        assert len(ds.device_stack()) == 100_000
        for scope in reversed(scopes if close else []):
            scope.__exit__(None, None, None)
        return len(ds.device_stack())

    assert in_thread(nest, True) == 0
    assert in_thread(nest, False) == 100_000
    gc.collect()
    assert sum(issubclass(type(each), stack.ScopeEntry) for each in gc.get_objects()) < 1000


@pytest.mark.parametrize("specifier", ["cpu", 1])
def test_copied_context_does_not_keep_the_callers_locals(virtual, specifier):
    def work():
        local = threading.Event()
        with ds.device(specifier):
            return contextvars.copy_context(), weakref.ref(local)

    context, local = work()
    assert local() is None
    assert context.run(ds.get_device) == ds.as_device(specifier)


def test_use_sets_this_contexts_default(gpus):
    ds.gpu(gpus[1]).use()
    assert gpus.both() == (gpus[1], gpus[1])
    assert (ds.device_stack(), ds.get_default_device()) == ((), ds.cpu())
    assert in_thread(ds.get_device) is ds.DummyDevice


@pytest.mark.parametrize("outer", ["cpu", 0])
def test_use_inside_a_scope_lasts_until_its_end(gpus, outer):
    with ds.device(outer):
        ds.gpu(gpus[2]).use()
        assert gpus.both() == (gpus[2], gpus[2])
        assert ds.device_stack() == (ds.gpu(gpus[2]),)
    assert gpus.both() == (-1, 0)


def test_process_default_is_seen_from_every_context(gpus):
    contextvars.Context().run(ds.set_default_device, gpus[2])
    assert gpus.both() == (gpus[2], gpus[2])
    assert in_thread(ds.get_device) == ds.get_default_device() == ds.gpu(gpus[2])
    with pytest.raises(ds.DeviceUnavailableError):
        ds.set_default_device(64)
    assert ds.get_default_device().id == gpus[2]
    ds.set_default_device(None)
    assert ds.get_device() is ds.DummyDevice


def test_default_set_inside_a_scope_takes_over_after_it(gpus):
    with ds.device(gpus[1]):
        ds.set_default_device(gpus[2])
        assert gpus.both() == (gpus[1], gpus[1])
    assert gpus.both() == (gpus[2], gpus[2])


def test_default_from_the_environment():
    script = "import devicestack as ds, cupy; print(ds.get_device(), cupy.empty(1).device.id)"
    assert python(script, gpus=4, DEVICESTACK_DEVICE="cuda:2") == "cuda:2 2"


def test_bad_default_in_the_environment_is_named():
    script = """
        import devicestack as ds
        try:
            ds.get_device()
        except ds.InvalidDeviceError as error:
            print(error)
    """
    assert "DEVICESTACK_DEVICE='cdua'" in python(script, DEVICESTACK_DEVICE="cdua")


def test_no_context_on_a_gpu_that_was_not_named():
    script = """
        import asyncio, numpy, devicestack as ds
        from support import in_thread
        ds.set_default_device(1)

        async def task():
            with ds.device(2):
                await asyncio.to_thread(ds.xp.zeros, 1)
            await asyncio.to_thread(ds.xp.zeros, 1)

        def scope():
            with ds.device(2):
                pass

        def load(**options):
            list(ds.DeviceLoader(numpy.ones((6, 2)), batch_size=2, **options))

        with ds.device(2):
            array, bound = ds.xp.zeros(2), ds.bind(lambda: ds.xp.zeros(1))
        for work in [
            scope, bound, load, ds.gpu(2).synchronize, ds.device_info, ds.current_gpu,
            lambda: asyncio.run(task()),
            lambda: ds.to_cpu(array),
            lambda: ds.to_gpu(array),
            lambda: ds.to_cpu(numpy.ones(1)),
            lambda: ds.ThreadPoolExecutor(1).submit(ds.xp.zeros, 1).result(),
            lambda: ds.map_devices(lambda: ds.xp.zeros(1), [1, 2, "cpu"]),
            lambda: load(workers=0),
            lambda: load(devices=[1, 2]),
            lambda: load(device="cpu"),
        ]:
            in_thread(work)
        print(sorted(machine.contexts))
    """
    assert python(script, gpus=4) == "[1, 2]"


ACTIONS = st.tuples(
    st.sampled_from(["enter", "enter", "shared", "exit", "raise", "fail", "use", "raw", "any"]),
    st.integers(-1, 3),
)


@pytest.mark.filterwarnings("ignore::devicestack.ScopeWarning")
@settings(max_examples=300)
@given(st.lists(ACTIONS, max_size=40))
def test_random_programs_follow_a_plain_model(gpus, actions):
    def play():
        shared = {id: ds.device(id) for id in range(-1, gpus.count)}
        opened, default, cuda = [], -1, 0  # each open scope is [scope, device, GPU to return to]

        def enclosing():
            return next((id for id in [*(e[1] for e in opened[::-1]), default] if id >= 0), None)

        for action, number in actions:
            id = number if number < 0 else gpus[number]
            if action in ("enter", "shared", "any"):
                id = (cuda if enclosing() is None else enclosing()) if action == "any" else id
                scope = shared[id] if action == "shared" else ds.device(id)
                scope = ds.device("cuda") if action == "any" else scope
                scope.__enter__()
                opened.append([scope, id, cuda if id >= 0 else None])
                cuda = id if id >= 0 else cuda
            elif action in ("exit", "raise") and opened:
                scope, _, back = opened.pop()
                with contextlib.suppress(KeyError), contextlib.ExitStack() as exits:
                    exits.push(scope)
                    if action == "raise":
                        raise KeyError
                cuda = cuda if back is None else back
            elif action == "fail":
                with pytest.raises(ds.DeviceUnavailableError):
                    ds.device(64).__enter__()
            elif action == "use" and id >= 0:
                ds.gpu(id).use()
                if opened:
                    opened[-1][1:] = id, cuda if opened[-1][2] is None else opened[-1][2]
                default, cuda = default if opened else id, id
            elif action == "raw" and id >= 0:
                gpus.set_raw(cuda := id)
            assert [each.id for each in ds.device_stack()] == [each[1] for each in opened]
            assert gpus.both() == (opened[-1][1] if opened else default, cuda)

    in_thread(play)


@pytest.mark.parametrize("scope", [ds.device(1), ds.device("cpu"), ds.device(None), ds.gpu(1)])
def test_async_with_names_the_fix(scope):
    async def work():
        async with scope:
            pass

    with pytest.raises(TypeError, match="Use a plain `with"):
        work().send(None)


def test_driver_that_has_no_contexts():
    """On ROCm, CuPy's two calls about contexts always fail. Only they are stood in for."""
    script = """
        def unsupported():
            raise RuntimeError("hipErrorNotSupported")
        import cupy, devicestack as ds
        cupy.cuda.driver.ctxGetCurrent = cupy.cuda.driver.ctxGetDevice = unsupported
        cupy.cuda.runtime.setDevice(3)
        for _ in range(2):
            with ds.device(1):
                with ds.device(2):
                    pass
                print(cupy.empty(1).device.id, end=" ")
            print(cupy.empty(1).device.id, end=" ")
    """
    assert python(script, gpus=4) == "1 3 1 3"


def test_stream_of_a_device(gpus):
    assert ds.cpu().stream is None
    device = ds.gpu(gpus[1])
    with ds.device(device, stream="new"), ds.device("cpu"):
        stream = device.stream
        assert stream is None if gpus.kind == "virtual" else stream.ptr == gpus.streams()[gpus[1]]
    assert gpus.kind == "virtual" or (stream.ptr != 0, device.stream.ptr) == (True, 0)
    assert gpus.both() == (-1, 0)


def test_thread_that_had_no_gpu_ends_on_a_default_that_was_set_meanwhile():
    script = """
        import cupy, devicestack as ds
        with ds.device(1):
            support.in_thread(ds.set_default_device, 2)
        print(cupy.empty(1).device.id, sorted(machine.contexts))
    """
    assert python(script, gpus=4) == "2 [1, 2]"
