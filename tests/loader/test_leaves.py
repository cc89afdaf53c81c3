"""A leaf arrives as `.to` would deliver it, and what the user keeps holds only its own memory."""

import sys
import threading

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import WAIT, installed, need, python
from support.loading import Numbers, mapped_bytes, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")
WAYS = {"inline": {"workers": 0}, "thread": {}, "processes": {"processes": "fork"}}


@pytest.fixture
def torch():
    with ds.testing.virtual_gpus(2, libraries=[(module := need("torch")).__name__]):
        yield module


@pytest.fixture
def data(torch):
    return need("support.torch_data")


@pytest.fixture(params=WAYS)
def load(request):
    return lambda source, **options: list(DeviceLoader(source, **WAYS[request.param], **options))


def where(array):
    return ds.get_device_from_array(array).id


@pytest.mark.parametrize("device", [-1, 1])
@pytest.mark.parametrize("arrays", [None, "torch"])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_subclass_keeps_its_type_and_what_it_knows(data, load, device, arrays, batch_size):
    *_, batch = load(data.Made(data.tagged, 2), device=device, arrays=arrays, batch_size=batch_size)
    assert (type(batch), batch.unit, where(batch)) == (data.Tagged, "mm", device)
    assert batch[..., -1].tolist() == ([0, 1] if batch_size else 1)


@pytest.mark.parametrize("device", [-1, 1])
@pytest.mark.parametrize("side", [2, 64])
def test_tensor_keeps_its_memory_format(torch, load, device, side):
    images = torch.rand(4, 3, side, side).contiguous(memory_format=torch.channels_last)
    given = images, images.bfloat16(), images[1:3], images[0].transpose(1, 2)
    (batch,) = load([0], collate=lambda _: given, device=device, arrays="torch")
    for found, wanted in zip(batch, given, strict=True):
        assert (found.stride(), where(found)) == (wanted.stride(), device)
        assert found.cpu().equal(wanted)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_object_whose_to_works_in_place_stays_in_the_dataset(torch, data, load, batch_size):
    graph = data.Graph(torch.arange(3))
    (batch,) = load([graph], device=1, batch_size=batch_size)
    moved = (batch[0] if batch_size else batch).store["x"]
    assert (moved.tolist(), where(moved), where(graph.store["x"])) == ([0, 1, 2], 1, -1)


def test_object_whose_to_device_works_in_place_may_hold_a_lock(virtual):
    class Box:
        def __init__(self):
            self.arrays, self.lock = [numpy.arange(2)], threading.Lock()

        def __to_device__(self, device):
            self.arrays[0] = ds.to_device(self.arrays[0], device)
            return self

    (moved,) = DeviceLoader([box := Box()], device=1)
    assert (where(moved.arrays[0]), where(box.arrays[0]), moved.lock) == (1, -1, box.lock)


def test_sparse_tensors_need_a_collate(torch, load):
    samples = [torch.eye(2).to_sparse()] * 2
    with pytest.raises(TypeError, match=r"Cannot collate item: .*sparse.*collate="):
        load(samples, batch_size=2)
    (batch,) = load(samples, batch_size=2, collate=torch.stack)
    assert batch.to_dense().tolist() == [[[1, 0], [0, 1]]] * 2


def test_kept_labels_hold_no_images():
    def sample(n):
        return numpy.zeros(1 << 18), numpy.full(1 << 12, n)

    before = mapped_bytes()
    labels = [y for _, y in DeviceLoader(range(20), transform=sample, processes="fork")]
    assert ([y[-1] for y in labels], mapped_bytes()) == (list(range(20)), before)


@pytest.mark.parametrize("device", [-1, 1])
def test_loader_between_epochs_holds_no_descriptor(simulated, device):
    loaders = [DeviceLoader(Numbers(6), processes="fork", device=device) for _ in range(4)]
    list(loaders[0])
    before = resources()[1]
    kept = [list(loader) for loader in loaders]
    assert ([int(ds.to_cpu(each[-1])[-1]) for each in kept], resources()[1]) == ([5] * 4, before)


def test_break_does_not_kill_a_program_that_has_sigpipes_default_action():
    script = """
        import itertools, signal, numpy, devicestack as ds
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        for _ in range(5):
            for batch in ds.DeviceLoader(itertools.repeat(numpy.ones(1 << 20)), processes="fork"):
                break
        print(batch.sum())
    """
    assert python(script) == "1048576.0"


@pytest.mark.parametrize("library", ["dask.array", "jax.numpy"])
def test_array_whose_library_has_started_its_threads(library):
    installed(library)
    script = f"""
        import numpy, {library} as library, devicestack as ds
        source = library.arange(6.0) * 2
        numpy.asarray(source)
        for transform in (None, float):
            options = {{"transform": transform, "processes": "fork", "timeout": {WAIT}}}
            print([batch.tolist() for batch in ds.DeviceLoader(source, batch_size=3, **options)])
    """
    assert python(script).splitlines() == ["[[0.0, 2.0, 4.0], [6.0, 8.0, 10.0]]"] * 2


@pytest.mark.parametrize(("name", "fix"), [("collate_fn", "collate="), ("num_workers", "workers=")])
def test_argument_of_dataloader_says_what_to_write(name, fix):
    with pytest.raises(TypeError, match=f"DeviceLoader has no argument '{name}'. Write {fix}"):
        DeviceLoader([1], **{name: 4})
