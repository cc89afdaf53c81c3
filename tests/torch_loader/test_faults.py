"""Each fault ends as it does under PyTorch's loader, and leaves nothing behind."""

import gc
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

from support import WAIT, environment, eventually, installed, python
from support.loading import mapped_bytes, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")


@pytest.fixture
def forked(DataLoader):
    """Builds a loader. Afterwards, no process, descriptor or block may be left."""

    def build(dataset, **options):
        return DataLoader(
            dataset, **{"num_workers": 2, "multiprocessing_context": "fork"} | options
        )

    list(build(range(2)))
    before = resources()
    yield build
    eventually(lambda: all(map(int.__le__, resources(), before)))


def firsts(batches):
    return [int(batch.ravel()[0]) for batch in batches]


def test_error_arrives_in_its_place_and_the_epoch_goes_on(data, forked):
    running, found = iter(forked(data.Made(data.failing, 6))), []
    for number in range(6):
        if number == 3:
            with pytest.raises(KeyError, match="in DataLoader worker process 1"):
                next(running)
        else:
            found.append(next(running)[0])
    assert (firsts(found), list(running)) == ([0, 1, 2, 4, 5], [])


def test_batch_that_cannot_be_pickled_is_an_error_in_its_place(data, forked):
    """PyTorch's own loader prints that error, and then waits for ever."""
    running = iter(forked(data.Made(lambda n: n or threading.Lock(), 2), batch_size=None))
    with pytest.raises(TypeError, match="cannot pickle"):
        next(running)
    assert list(running) == [1]


def test_worker_that_hangs(data, forked):
    go_on = multiprocessing.get_context("fork").Event()
    running = iter(forked(data.Made(lambda n: go_on.wait(WAIT) and data.wide(n), 4), timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out"):
        next(running)
    go_on.set()
    running._timeout = WAIT
    assert firsts(running) == [0, 1, 2, 3]


def test_worker_that_is_killed():
    """PyTorch raises the error from a signal handler, so this needs a process of its own."""
    installed("torch")
    script = """
        import multiprocessing, os, pytest, support
        from devicestack.torch import DataLoader
        from support.loading import resources
        from support.torch_data import Made, wide
        context = multiprocessing.get_context("fork")
        def load(last):
            has_the_rest = context.Event()
            def sample(n):
                return os.kill(os.getpid(), 9) if n == last and has_the_rest.wait() else wide(n)
            loader = DataLoader(Made(sample, 20), num_workers=2, multiprocessing_context=context)
            return len([n == last - 1 and has_the_rest.set() for n, _ in enumerate(loader)])
        load(20)
        before = resources()
        with pytest.raises(RuntimeError, match="DataLoader worker .*(Killed|exited unexpectedly)"):
            load(9)
        support.eventually(lambda: all(map(int.__le__, resources(), before)))
        print(load(20))
    """
    assert python(script) == "20"


@pytest.mark.parametrize("persistent", [False, True])
def test_break_and_two_iterators_at_once(torch, data, forked, persistent):
    def use(kind):
        loader = kind(data.Made(data.wide, 9), num_workers=2, persistent_workers=persistent)
        first = list(itertools.islice(loader, 2))
        return firsts([*first, *itertools.chain(*zip(loader, loader, strict=False))])

    assert use(forked) == use(torch.utils.data.DataLoader)


def test_break_ends_the_workers_without_the_collector(data, forked):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        for _ in forked(data.Made(data.wide, 9)):
            break
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


def test_exhausted_iterator_holds_no_block(data, forked):
    before = mapped_bytes()
    running = iter(forked(data.Made(data.wide, 9)))
    assert (firsts(running), mapped_bytes()) == (list(range(9)), before)


def test_fork_in_the_training_loop(data, forked):
    """The child keeps its batch while the parent moves on, and its end changes nothing there."""

    def check(batch):
        assert moved_on.wait(WAIT)
        os._exit(int(batch.max()))

    context = multiprocessing.get_context("fork")
    moved_on, running = context.Event(), iter(forked(data.Made(data.wide, 30), num_workers=1))
    (reader := context.Process(target=check, args=(next(running),))).start()
    kept = [next(running)]
    if (dropper := os.fork()) == 0:
        kept.clear()
        os._exit(0)
    assert firsts(running) == list(range(2, 30))
    moved_on.set()
    reader.join(WAIT)
    os.waitpid(dropper, 0)
    assert (reader.exitcode, firsts(kept)) == (0, [1])


def test_ctrl_c():
    installed("torch")
    script = """
        import multiprocessing, signal, sys
        from devicestack.torch import DataLoader
        from support.torch_data import Made, wide
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            for n, _ in enumerate(DataLoader(Made(wide, 10**7), num_workers=2)):
                if n == 5:
                    print(*(each.pid for each in multiprocessing.active_children()), flush=True)
        except KeyboardInterrupt:
            print("interrupted")
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    options = {"env": environment(), "start_new_session": True, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **options) as program:
        workers = list(map(int, program.stdout.readline().split()))
        os.killpg(program.pid, signal.SIGINT)  # as a terminal does
        assert (len(workers), program.communicate(timeout=WAIT)[0]) == (2, b"interrupted\n")
    assert not any(os.path.exists(f"/proc/{pid}") for pid in workers)


def test_many_epochs_are_flat(data, forked):
    """Each ends early, and a validation loader forks while the loop still holds a batch."""
    loader, sizes = forked(data.Made(data.wide, 8), persistent_workers=True), []
    for epoch in range(1000):
        batches = list(itertools.islice(loader, 3))
        if epoch % 100 == 0:
            assert firsts(forked(data.Made(data.wide, 2), num_workers=1)) == [0, 1]
            sizes.append(resources()[1:])
        assert firsts(batches) == [0, 1, 2]
    descriptors, mappings = zip(*sizes, strict=True)
    assert max(descriptors) - min(descriptors) <= 14 and max(mappings) <= 14


def test_batches_are_the_users_to_keep_and_to_change(data, forked):
    before = resources()
    kept = [batch.add_(1000)[0, :2] for batch in forked(data.Made(data.wide, 200))]
    assert firsts(kept) == list(range(1000, 1200))
    assert resources()[2] - before[2] <= 10


def test_kept_labels_hold_no_images(torch, data, forked):
    images, before = torch.zeros(1 << 20), mapped_bytes()
    labels = [y for _, y in forked(data.Made(lambda n: (images, data.wide(n)), 20))]
    assert (firsts(labels), mapped_bytes()) == (list(range(20)), before)


def test_batches_of_changing_size_and_one_of_2_gb(torch, data, forked):
    sizes = [1 << 16, 10, 1 << 20, (1 << 31) + 7, 1 << 17, 0, *[1 << 16] * 8, 1 << 22, 1 << 16]
    dataset = data.Made(lambda n: torch.tensor(n, dtype=torch.uint8).expand(sizes[n]), len(sizes))
    loader = forked(dataset, num_workers=1, persistent_workers=True)
    found = [(x.numel(), {*x[0, ::4099].tolist(), *x[0, -1:].tolist()}) for x in loader]
    assert found == [(size, {n} if size else set()) for n, size in enumerate(sizes)]
    assert mapped_bytes() < 1 << 26


def test_default_collate_puts_nothing_in_dev_shm(data, forked, torch):
    """So the size of `/dev/shm` cannot matter."""
    for make in (data.labelled, data.tagged, data.nested, data.arrays):
        for batch in forked(data.Made(make, 4), batch_size=2):
            tensors = [x for x in torch.utils._pytree.tree_leaves(batch) if torch.is_tensor(x)]
            assert tensors and not any(x.is_shared() for x in tensors if x.numel())


def test_worker_that_cannot_have_a_block_still_delivers(data, forked):
    def limit_file_size(_):
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))

    before = mapped_bytes()
    batches = list(forked(data.Made(data.wide, 6), worker_init_fn=limit_file_size))
    assert (firsts(batches), mapped_bytes()) == (list(range(6)), before)
