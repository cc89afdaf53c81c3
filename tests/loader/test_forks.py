"""A fork waits until the loaders' threads are between samples."""

import os
import threading
import warnings

import pytest

from devicestack import DeviceLoader, LoaderWarning
from devicestack._loader.workers import forks
from support import WAIT, eventually, installed, python
from support.loading import AnyDataset


class Dataset(AnyDataset):
    COUNT = 10**6


def child_can_take(lock):
    if (child := os.fork()) == 0:
        os._exit(not lock.acquire(blocking=False))
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("role", ["source", "iterable", "transform", "threads", "processes"])
def test_child_inherits_no_lock_that_a_sample_holds(role):
    def locked(*arguments):
        with lock:
            inside.set()
            eventually(lambda: forks.pending or done.is_set())
        return 1

    lock, inside, done = threading.Lock(), threading.Event(), threading.Event()
    items = map(locked, range(10**6))
    options = {
        "source": {"source": Dataset(locked)},
        "iterable": {"source": items},
        "transform": {"source": range(10**6), "transform": locked},
        "threads": {"source": Dataset(locked), "thread_safe": True},
        "processes": {"source": items, "processes": "fork"},
    }[role]
    with DeviceLoader(**options, batch_size=10**4) as loader:
        consumer = threading.Thread(target=next, args=(iter(loader), None))
        consumer.start()
        try:
            for _ in range(3):
                inside.clear() if not lock.locked() else None
                assert inside.wait(WAIT) and child_can_take(lock)
        finally:
            done.set()
    consumer.join()


@pytest.mark.parametrize("forker", ["DeviceLoader", "DataLoader", "ours", "Pool"])
def test_beside_a_loader_that_draws_from_numpy(forker):
    if forker in ("DataLoader", "ours"):
        installed("torch")
    script = f"""
        import multiprocessing, numpy, devicestack as ds
        class Noise:
            def __len__(self):
                return 8
            def __getitem__(self, index):
                numpy.random.rand(400_000)  # it holds the generator's lock, and not the GIL
                return index
        def forking():
            if {forker!r} == "DeviceLoader":
                return ds.DeviceLoader(Noise(), processes="fork", timeout=60)
            if {forker!r} == "Pool":
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    return pool.map_async(Noise().__getitem__, range(8)).get(60)
            import torch, devicestack.torch
            kind = (devicestack.torch if {forker!r} == "ours" else torch.utils.data).DataLoader
            return kind(Noise(), None, num_workers=2, multiprocessing_context="fork", timeout=60)
        for _ in range(5):
            running = iter(ds.DeviceLoader(Noise(), prefetch=8))
            assert [next(running), *forking(), *running] == [0, *range(8), *range(1, 8)]
    """
    python(script, flags=["-Werror::RuntimeWarning"])


def test_fork_waits_once_for_a_stuck_sample(monkeypatch):
    monkeypatch.setattr(forks, "PATIENCE", 0.05)
    entered, release = threading.Semaphore(0), threading.Semaphore(0)
    data = Dataset(lambda self, index: (entered.release(), release.acquire(timeout=WAIT))[1])
    consumer = threading.Thread(
        target=list, args=[DeviceLoader(data, sampler=[0, 1], batch_size=2)]
    )
    consumer.start()
    for _ in range(2):
        assert entered.acquire(timeout=WAIT)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert all(child_can_take(threading.Lock()) for _ in range(3))
        assert ["spawn" in str(w.message) for w in caught if w.category is LoaderWarning] == [True]
        release.release()
    consumer.join()


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"thread_safe": True}], ids=str)
def test_sample_that_forks_waits_neither_for_itself_nor_for_its_reader(options, nested):
    data = Dataset(lambda self, index: child_can_take(threading.Lock()))
    loader = DeviceLoader(data, sampler=range(6), **options)
    assert list(DeviceLoader(iter(loader)) if nested else loader) == [True] * 6


def test_sample_that_waits_for_another_loader_can_end():
    def read(self, index):
        with lock:
            inside.set()
            eventually(lambda: forks.pending)
            return [next(inner) for _ in range(9)][-1]

    lock, inside = threading.Lock(), threading.Event()
    inner = iter(DeviceLoader(Dataset()))
    found = []
    consumer = threading.Thread(
        target=found.extend, args=[DeviceLoader(Dataset(read), sampler=[0])]
    )
    consumer.start()
    assert inside.wait(WAIT) and child_can_take(lock)
    consumer.join()
    assert found == [8]


@pytest.mark.parametrize("fork", ["os.fork() or os._exit(0)", "list(ours)"])
def test_ctrl_c_during_the_wait_is_not_lost(fork):
    script = f"""
        import os, signal, threading, time, support, devicestack as ds
        from devicestack._loader.workers import forks
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stuck(item):
            if item:
                inside.set()
                support.eventually(lambda: forks.pending)
                time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGINT)
                interrupted.wait(60)
            return item
        inside, interrupted = threading.Event(), threading.Event()
        next(running := iter(ds.DeviceLoader(range(2), transform=stuck)))
        ours = ds.DeviceLoader(range(2), processes="fork")
        inside.wait()
        try:
            {fork}
            support.eventually(lambda: False)
        except KeyboardInterrupt:
            interrupted.set()
            print(list(running), list(ours))
    """
    assert python(script) == "[1] [0, 1]"
