"""The way onto a GPU. These tests use PyTorch alone, so they also run with TESTS_WITHOUT_CUPY=1."""

import gc
import itertools

import numpy
import pytest

import devicestack as ds
import support
from support import in_thread, need, python
from support.loading import is_in_a_block, resources

pytestmark = pytest.mark.gpu
STALL = 20_000_000  # cycles. Simulated work is always as late as it can be


@pytest.fixture
def gpu(torch):
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch's build for CUDA")
    yield (last := torch.cuda.device_count() - 1)
    torch.cuda.synchronize(last)


def numbers(tensors):
    return [set(each.cpu().ravel().tolist()) for each in tensors]


def each_of(count):
    return [{n} for n in range(count)]


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("collate", [None, "wrapped_default", "views"])
def test_batches_are_pytorchs_with_to_on_each_tensor(
    torch, data, DataLoader, gpu, collate, workers, pin_memory
):
    def moved(value):
        if isinstance(value, torch.Tensor):
            return value.to(gpu)
        if isinstance(value, dict):
            return {key: moved(each) for key, each in value.items()}
        if isinstance(value, data.Pair):
            return data.Pair(*map(moved, value))
        return type(value)(map(moved, value)) if isinstance(value, (list, tuple)) else value

    def load(kind, move, **more):
        torch.manual_seed(0)
        options = {"num_workers": workers, "pin_memory": pin_memory, "shuffle": True, **more}
        collate_fn = collate and getattr(data, collate)
        loader = kind(data.Made(data.nested, 5), 2, collate_fn=collate_fn, **options)
        return [data.described(move(batch)) for batch in loader], torch.rand(1).item()

    expected = load(torch.utils.data.DataLoader, moved)
    assert load(DataLoader, lambda batch: batch, device=gpu) == expected


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("streams", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
def test_consumer_that_reads_late_on_its_own_stream(
    torch, data, DataLoader, gpu, workers, streams, keeps
):
    turns = itertools.cycle([torch.cuda.Stream(gpu) for _ in range(streams)])
    options = {"num_workers": workers, "persistent_workers": workers > 0, "device": gpu}
    loader = DataLoader(data.Made(data.wide, 20), **options)
    for _ in range(2):  # the first epoch loads kernels, which can synchronise and so hide a fault
        running, reads, kept = iter(loader), [], []
        for stream in itertools.islice(turns, 20):
            with torch.cuda.stream(stream):
                batch = next(running)
                torch.cuda._sleep(STALL)
                reads.append(torch.cat([batch] * 4))  # too large to take a batch's memory
                kept += [batch] * keeps
                del batch
            need("devicestack._transport.tensor_copies")._side_stream(gpu).synchronize()
        torch.cuda.synchronize(gpu)
        assert (numbers(reads), numbers(kept)) == (each_of(20), each_of(20 * keeps))


def test_batch_waits_for_a_stalled_copy(torch, data, DataLoader, gpu):
    """A block that was refilled before its copy had read it would show too."""
    side = need("devicestack._transport.tensor_copies")._side_stream(gpu)
    loader = DataLoader(data.Made(data.wide, 12), num_workers=1, device=gpu)
    for _ in range(2):
        running, reads = iter(loader), []
        for _ in range(12):
            with torch.cuda.stream(side):
                torch.cuda._sleep(STALL)
            reads.append(next(running).clone())
        assert numbers(reads) == each_of(12)


@pytest.mark.parametrize("workers", [0, 2])
def test_loop_that_changed_only_its_import(torch, data, DataLoader, gpu, workers):
    for scope in (gpu, "cpu"):
        with ds.device(scope):
            loader = DataLoader(data.Made(data.labelled, 20), num_workers=workers, pin_memory=True)
        reads = []
        for x, _ in loader:
            assert x.is_cuda if scope == gpu else x.is_pinned() and not is_in_a_block(x.data_ptr())
            with torch.cuda.device(gpu):
                torch.cuda._sleep(STALL)
            reads.append(x.to(gpu, non_blocking=True))
        assert numbers(reads) == each_of(20)


@pytest.mark.parametrize("pin_memory", [False, True])
def test_what_stays_on_the_host_is_copied_out_of_pinned_memory(
    torch, data, DataLoader, gpu, pin_memory
):
    def collate(samples):
        x = torch.stack(samples)
        return x, data.Opaque(x), x.numpy(), data.Graph(x), data.tagged(int(x[0, 0]))

    options = {"collate_fn": collate, "num_workers": 1, "pin_memory": pin_memory, "device": gpu}
    x, opaque, array, graph, tagged = zip(
        *DataLoader(data.Made(data.wide, 8), **options), strict=True
    )
    assert not any(is_in_a_block(each.x.data_ptr()) or each.x.is_pinned() for each in opaque)
    assert not any(is_in_a_block(each.ctypes.data) for each in array)
    assert {type(each) for each in array} == {numpy.ndarray}
    assert {(type(each), each.unit) for each in tagged} == {(data.Tagged, "mm")}
    for moved in (x, [each.store["x"] for each in graph], tagged):
        assert (numbers(moved), {each.device.index for each in moved}) == (each_of(8), {gpu})
    assert numbers(each.x for each in opaque) == each_of(8)


def test_pinned_buffer_that_the_dataset_refills(torch, data, DataLoader, gpu):
    buffer = data.wide(0).pin_memory()
    batches = list(DataLoader(data.Made(buffer.fill_, 6), batch_size=None, device=gpu))
    assert numbers(batches) == each_of(6)


def test_at_most_two_batches_wait_for_a_slow_gpu(torch, data, DataLoader, gpu):
    steps = []
    with torch.cuda.device(gpu):
        for _ in DataLoader(data.Made(data.wide, 10), num_workers=1, device=gpu):
            assert all(step.query() for step in steps[:-2])
            torch.cuda._sleep(STALL)
            steps.append(torch.cuda.current_stream().record_event())


def test_blocks_are_pinned_once_and_nothing_is_left(torch, data, DataLoader, gpu, monkeypatch):
    copies, pinned = need("devicestack._transport.tensor_copies"), []
    pin = copies.pin
    monkeypatch.setattr(copies, "pin", lambda *args: pinned.append(pin(*args)) or pinned[-1])
    list(DataLoader(range(2), num_workers=1, device=gpu))
    before, options = resources(), {"num_workers": 2, "persistent_workers": True, "device": gpu}
    loader = DataLoader(data.Made(data.labelled, 20), **options)
    for _ in range(3):
        assert numbers([x for x, _ in loader]) == each_of(20)
    assert 0 < len(pinned) <= 14 and None not in pinned  # for 60 batches
    next(iter(loader))
    del loader
    support.eventually(lambda: all(map(int.__le__, resources(), before)))


def test_it_works_where_pinning_is_refused(torch, data, DataLoader, gpu, monkeypatch):
    """CUDA refuses to pin memory twice, so each block is pinned here before the loader tries."""
    copies, results, undo = need("devicestack._transport.tensor_copies"), [], []
    pin = copies.pin

    def pin_again(*args):
        unpin = pin(*args)
        results.append(pin(*args))
        undo.append(unpin())
        return results[-1]

    monkeypatch.setattr(copies, "pin", pin_again)
    doubled = [x * 2 for x in DataLoader(data.Made(data.wide, 9), num_workers=1, device=gpu)]
    assert (numbers(doubled), set(results)) == ([{2 * n} for n in range(9)], {None})


def test_cuda_is_pytorchs_current_device_at_each_iter(torch, data, DataLoader, gpu):
    for specifier in ("cuda", torch.device("cuda"), "auto"):
        options = {"num_workers": 1, "persistent_workers": True, "device": specifier}
        loader = DataLoader(data.Made(data.wide, 4), **options)
        for current in (gpu, 0):
            with torch.cuda.device(current):
                running = iter(loader)
            batches = list(running)
            assert ({x.device.index for x in batches}, numbers(batches)) == ({current}, each_of(4))


def test_changing_the_device_to_the_cpu_shows_no_pinned_memory(data, DataLoader, gpu):
    loader = DataLoader(data.Made(data.wide, 4), num_workers=1, persistent_workers=True, device=gpu)
    assert all(x.is_cuda for x in loader)
    loader.device = "cpu"
    assert [(x.is_cpu, x.is_pinned()) for x in loader] == [(True, False)] * 4


def test_in_a_lease_and_from_another_thread(torch, data, DataLoader, gpu):
    with ds.DevicePool([gpu]).lease():
        loader = DataLoader(data.Made(data.wide, 4), num_workers=1)
        here = list(loader)
    before = torch.cuda.current_device()
    for batches in (here, in_thread(list, loader), list(loader)):
        assert ({x.device.index for x in batches}, numbers(batches)) == ({gpu}, each_of(4))
    assert torch.cuda.current_device() == before


def test_torchvisions_transforms(torch, data, DataLoader, gpu):
    v2, kinds = need("torchvision.transforms.v2"), need("torchvision.tv_tensors")
    augment = v2.Compose([v2.RandomResizedCrop(64), v2.RandomHorizontalFlip()])

    def sample(n):
        boxes = kinds.BoundingBoxes([[9, 9, 60, 70]], format="XYXY", canvas_size=(80, 80))
        return augment(kinds.Image(torch.rand(3, 80, 80)), boxes)

    def load(kind, **options):
        torch.manual_seed(0)
        return list(kind(data.Made(sample, 4), 2, num_workers=1, **options))

    for collate in (None, list):
        theirs = load(torch.utils.data.DataLoader, collate_fn=collate)
        ours = load(DataLoader, collate_fn=collate, device=gpu)
        assert data.described(ours) == data.described(ds.to_device(theirs, gpu))
    assert (type(ours[0][0][1]), ours[0][0][1].canvas_size) == (kinds.BoundingBoxes, (64, 64))


def test_forked_worker_leaves_a_batch_in_the_parents_garbage_alone(data, DataLoader, gpu):
    gc.disable()
    try:
        garbage = list(DataLoader(data.Made(data.wide, 1), device=gpu))
        garbage.append(garbage)
        del garbage
        options = {"num_workers": 1, "multiprocessing_context": "fork", "device": gpu}
        loader = DataLoader(
            data.Made(data.wide, 2), worker_init_fn=lambda _: gc.collect(), **options
        )
        assert numbers(loader) == each_of(2)
    finally:
        gc.enable()


def test_gpu_memory_stays_flat(torch, data, DataLoader, gpu):
    loader, sizes = DataLoader(data.Made(data.wide, 40), device=gpu), []
    for _ in range(2):
        assert sum(1 for _ in loader) == 40
        gc.collect()
        sizes.append((torch.cuda.memory_allocated(gpu), torch.cuda.memory_reserved(gpu)))
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize("cupy", [False, True])
def test_no_context_is_made_on_any_other_gpu(cupy):
    support.need_simulated_torch()
    if not support.rehearsed_gpus():
        pytest.skip("only the simulator lists its contexts")
    script = f"""
        import support
        machine = support.simulate(4, torch=True, cupy={cupy})
        import torch
        from devicestack.torch import DataLoader
        from support.torch_data import Made, labelled
        loaders = [
            DataLoader(Made(labelled, 4), 2, num_workers=n, pin_memory=pins, device=2)
            for n in (0, 1) for pins in (False, True)
        ]
        print(DataLoader([1], device="auto").device, machine.contexts)
        found = {{(x.device.index, y.device.index) for loader in loaders for x, y in loader}}
        print(found, machine.contexts, torch.cuda.current_device())
    """
    assert python(script) == "cuda set()\n{(2, 2)} {2} 0"
