"""Loaders that share an object never hang, and never use it at once."""

import asyncio
import contextlib
import threading

import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import WAIT, eventually
from support.loading import AnyDataset


class Dataset(AnyDataset):
    COUNT = 12


class Exclusive:
    """A transform that notes every call which begins while another is under way."""

    def __init__(self):
        self.busy, self.overlaps = threading.Lock(), 0

    def __call__(self, value):
        if self.busy.acquire(blocking=False):
            threading.Event().wait(0.0005)
            self.busy.release()
        else:
            self.overlaps += 1
        return value


def by_task(iterator):
    return asyncio.run(asyncio.wait_for(anext(iterator), WAIT))


def by_job(iterator):
    with ds.ThreadPoolExecutor(1) as pool:
        return pool.submit(next, iterator).result()


@pytest.mark.parametrize("take", [next, by_task, by_job])
@pytest.mark.parametrize("outer", [{}, {"workers": 0}], ids=str)
@pytest.mark.parametrize("inner", [{}, {"workers": 0}], ids=str)
def test_dataset_reads_from_a_running_loader_with_its_transform(take, outer, inner):
    def read(self, index):
        self.depth += 1
        depths.add(self.depth)
        found = take(running)
        self.depth -= 1
        return found

    transform, depths = Exclusive(), set()
    running = iter(DeviceLoader(range(100, 200), transform=transform, timeout=WAIT, **inner))
    assert next(running) == 100
    data = Dataset(read, depth=0)
    first, second = (DeviceLoader(data, transform=transform, timeout=WAIT, **outer) for _ in "ab")
    found = [item for pair in zip(first, second, strict=True) for item in pair]
    assert (sorted(found), depths, transform.overlaps) == (list(range(101, 125)), {1}, 0)


def test_turn_is_lent_through_a_loader_that_shares_nothing():
    transform = Exclusive()
    inner = iter(DeviceLoader(range(100), transform=transform, timeout=WAIT))
    middle = iter(DeviceLoader(map(lambda item: item + 1, inner), timeout=WAIT))  # noqa: C417
    outer = DeviceLoader(Dataset(lambda *_: next(middle)), transform=transform, timeout=WAIT)
    assert (list(outer), transform.overlaps) == (list(range(1, 13)), 0)


def test_cycle_is_an_error_that_names_the_shared_object():
    def reading(source):
        def read(self, index):
            both_have_a_turn.wait(WAIT)
            return next(source)

        return Dataset(read)

    both_have_a_turn, left, right = threading.Barrier(2), Exclusive(), Exclusive()
    loaders = [
        DeviceLoader(reading(iter(DeviceLoader([1], transform=needs))), sampler=[0], transform=has)
        for has, needs in ((left, right), (right, left))
    ]
    with ds.ThreadPoolExecutor(2) as pool:
        errors = [job.exception(WAIT) for job in [pool.submit(list, each) for each in loaders]]
    assert any(errors)
    assert all("deadlocked over a" in str(e) and "Exclusive" in str(e) for e in errors if e)


@pytest.mark.parametrize(
    "later",
    [{}, {"timeout": 0.05}, {"timeout": WAIT}, {"workers": 0}, {"processes": "fork"}],
    ids=str,
)
def test_call_that_timed_out_is_waited_for_no_longer_than_its_timeout(later):
    entered, release = threading.Event(), threading.Event()
    data = Dataset(lambda self, n: (entered.set(), release.wait(WAIT), n)[2])
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        with pytest.raises(TimeoutError, match="stuck source"):
            list(DeviceLoader(data, timeout=0.2))
        assert entered.is_set()
        with pytest.raises(TimeoutError, match=r"still inside a .*Dataset.*processes=True"):
            list(DeviceLoader(data, **later))
    eventually(lambda: not any("devicestack-loader" in t.name for t in threading.enumerate()))
    assert list(DeviceLoader(data, **{**later, "timeout": WAIT})) == list(range(12))


def test_loader_that_a_sample_builds_does_not_read_ahead_beside_that_sample():
    def read(self, index):
        inner = iter(DeviceLoader(range(50), transform=transform, prefetch=20, timeout=WAIT))
        return sum(transform(next(inner)) for _ in range(20))

    transform = Exclusive()
    outer = DeviceLoader(Dataset(read), sampler=[0], transform=transform, timeout=WAIT)
    assert (list(outer), transform.overlaps) == ([190], 0)
