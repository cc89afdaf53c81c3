"""`cache_per_device`."""

import gc
import multiprocessing.dummy
import threading
import weakref

import numpy
import pytest

import devicestack as ds
from support import WAIT, need, python, values


def counting():
    calls = []

    @ds.cache_per_device
    def zeros(size, *, fill=None):
        """Its own words."""
        calls.append(ds.get_device().id)
        return ds.xp.zeros(size)

    return zeros, calls


def test_one_result_for_each_device_and_set_of_arguments(gpus):
    zeros, calls = counting()
    ids = [-1, *sorted({gpus[1], gpus[2]})]
    results = {}
    for id in ids * 2:
        with ds.device(id):
            assert results.setdefault(id, zeros(2)) is zeros(2)
            assert ds.get_device_from_array(zeros(2)).id == id
    assert calls == ids
    ds.set_default_device(gpus[2])
    assert zeros(2) is results[gpus[2]]
    others = [zeros(3), *(zeros(2, fill=fill) for fill in (1, 1.0, True, numpy.float32(1)))]
    assert len(calls) == len(ids) + len(others)
    assert (zeros.__name__, zeros.__doc__) == ("zeros", "Its own words.")


def test_cache_clear_forgets_every_device_and_frees_the_results(gpus):
    (zeros, calls), (other, other_calls) = counting(), counting()
    with ds.device(gpus[1]):
        first, _ = weakref.ref(zeros(1)), other(1)
    zeros(1)
    zeros.cache_clear()
    gc.collect()
    assert first() is None
    with ds.device(gpus[1]):
        zeros(1), other(1)
    zeros(1)
    assert (calls, other_calls) == ([gpus[1], -1] * 2, [gpus[1]])


def test_method():
    class Filter:
        @ds.cache_per_device
        def taps(self, size):
            return [self, size]

    one, two = Filter(), Filter()
    assert (one.taps(1) is one.taps(1), two.taps(1)) == (True, [two, 1])


def test_result_is_made_on_the_device_in_force_whatever_cuda_is_on(gpus):
    raw = ds.cache_per_device(lambda: gpus.module.empty(1))
    with ds.device(gpus[1]), ds.gpu(gpus[2]).create_context():
        assert (raw().device.id, gpus.landed()) == (gpus[1], gpus[2])


def test_bad_input():
    zeros, calls = counting()
    with pytest.raises(TypeError, match=r"zeros .* argument 0, a numpy.ndarray, is unhashable"):
        zeros(numpy.ones(1))
    with pytest.raises(TypeError, match="argument 'fill', a tuple, is unhashable"):
        zeros(1, fill=([],))
    with pytest.raises(TypeError, match="integer"):  # the function's own error
        zeros(1.5)
    assert calls == [-1]

    async def coroutine():
        pass

    for wrong in (3, coroutine, lambda: (yield)):
        with pytest.raises(TypeError, match=r"callable|plain function"):
            ds.cache_per_device(wrong)


def test_exception_is_not_remembered():
    outcomes = [None, KeyError("first")]

    @ds.cache_per_device
    def flaky():
        if error := outcomes.pop():
            raise error

    with pytest.raises(KeyError, match="first"):
        flaky()
    assert (flaky(), flaky(), outcomes) == (None, None, [])


@pytest.mark.parametrize("fails_once", [False, True])
def test_racing_threads_make_it_once(gpus, fails_once):
    asking, calls = threading.Semaphore(0), []

    class Key:
        """It is hashed inside the call, so it tells when a thread is past the point of return."""

        seen = threading.local()

        def __hash__(self):
            if not vars(self.seen).setdefault("before", False):
                self.seen.before = True
                asking.release()
            return 0

    @ds.cache_per_device
    def make(key):
        calls.append(key)
        if len(calls) == 1:
            assert all(asking.acquire(timeout=WAIT) for _ in range(6))
            if fails_once:
                raise KeyError
        return ds.xp.zeros(1)

    with ds.device(gpus[1]), ds.ThreadPoolExecutor(6) as pool:
        jobs = [pool.submit(make, key) for key in [Key()] * 6]
    results = {id(job.result()) for job in jobs if job.exception() is None}
    failures = sum(job.exception() is not None for job in jobs)
    assert (len(results), failures, len(calls)) == (1, fails_once, 1 + fails_once)


def test_other_devices_and_arguments_do_not_wait(virtual):
    together = threading.Barrier(3, timeout=WAIT)
    meet = ds.cache_per_device(lambda n: together.wait())

    def ask(gpu, n):
        with ds.device(gpu):
            return meet(n)

    with multiprocessing.dummy.Pool(3) as pool:
        assert sorted(pool.starmap(ask, [(1, 0), (2, 0), (1, 1)], 1)) == [0, 1, 2]


@pytest.mark.parametrize("given", [False, True])
def test_second_stream_reads_what_the_first_had_only_queued(cupy_gpus, given):
    gpus, gpu = cupy_gpus, cupy_gpus[1]
    table = ds.cache_per_device(gpus.late_write)
    opened, has_made, has_read = threading.Barrier(2), threading.Event(), threading.Event()

    def work(is_first):
        with ds.device(gpu):
            stream = gpus.module.cuda.Stream(non_blocking=True) if given else "new"
        with ds.device(gpu, stream=stream):
            opened.wait(WAIT)
            if is_first:
                table()
                has_made.set()
                return has_read.wait(WAIT)
            assert has_made.wait(WAIT)
            array, expected = table()
            found = values(array)
            has_read.set()
            return found == expected

    with multiprocessing.dummy.Pool(2) as pool:
        assert pool.map(work, [True, False], 1) == [True, True]


def test_cache_clear_does_not_free_what_a_stream_has_yet_to_read(cupy_gpus):
    gpus, new_stream = cupy_gpus, cupy_gpus.module.cuda.Stream
    table = ds.cache_per_device(lambda: ds.to_gpu(numpy.full(4096, 7, "u1")))
    maker, reader = new_stream(non_blocking=True), new_stream(non_blocking=True)
    with ds.device(0, stream=maker):
        table()
    with ds.device(0, stream=reader):
        copy = gpus.late_copy(table())
    table.cache_clear()
    with ds.device(0, stream=maker):
        assert values(gpus.module.zeros(4096, "u1")) == {0}  # it takes the freed block
    with ds.device(0, stream=reader):
        assert values(copy) == {7}


@pytest.mark.gpu
def test_tensor_from_pytorchs_own_stream_is_ready(real):
    torch = need("torch")
    if real.kind != "real" or not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")

    @ds.cache_per_device
    def table():
        tensor = torch.zeros(4096, device="cuda")
        torch.cuda._sleep(100_000_000)
        return {"t": tensor.fill_(7)}

    with ds.device(0), torch.cuda.stream(stream := torch.cuda.Stream()):
        table()
        assert stream.query()


def test_nothing_outlives_virtual_gpus():
    zeros, calls = counting()
    on_host = zeros(1)
    for _ in range(2):
        with ds.testing.virtual_gpus(1), ds.device(0):
            result = weakref.ref(zeros(1))
            assert (zeros(1) + 1).tolist() == [1]
    with ds.testing.virtual_gpus(1):
        gc.collect()
        assert result() is None
    assert (zeros(1) is on_host, calls) == (True, [-1, 0, 0])


def test_forked_child_starts_empty_even_while_a_result_is_being_made():
    script = """
        import os, threading, warnings, devicestack as ds
        warnings.simplefilter("ignore")
        parent, inside, forked = os.getpid(), threading.Event(), threading.Event()

        @ds.cache_per_device
        def owner(slow):
            if slow and os.getpid() == parent:
                inside.set(), forked.wait()
            return os.getpid()

        with ds.device(1):
            owner(False)
        owner(False)
        threading.Thread(target=owner, args=[True]).start()
        inside.wait()
        if not os.fork():
            print(owner(False) == owner(True) == os.getpid(), flush=True)
            os._exit(0)
        os.wait(), forked.set()
        print(owner(False) == owner(True) == parent)
    """
    assert python(script, gpus=2) == "True\nTrue"


def test_order_of_keywords_counts():
    names = ds.cache_per_device(lambda **named: list(named))
    assert (names(x=2, y=3), names(y=3, x=2)) == (["x", "y"], ["y", "x"])


def test_result_is_not_searched_past_its_tree():
    class Visited(list):
        def __iter__(self):
            raise AssertionError("it was searched")

    class Plan:
        neighbours = None

    plan, cycle = Plan(), []
    plan.neighbours = Visited([1])
    cycle.append(cycle)
    assert ds.cache_per_device(lambda: {"plan": plan})()["plan"] is plan
    assert ds.cache_per_device(lambda: cycle)() is cycle


def test_array_inside_any_object_is_ready_for_another_stream(cupy_gpus):
    class Plan:
        def __init__(self):
            self.array, self.expected = cupy_gpus.late_write()

    cached, cuda = ds.cache_per_device(Plan), cupy_gpus.module.cuda
    with ds.device(cupy_gpus[1]):
        with cuda.Stream(non_blocking=True) as first:  # noqa: F841 (it must outlive the read)
            plan = cached()
        with cuda.Stream(non_blocking=True):
            assert set(plan.array.get().tolist()) == plan.expected
