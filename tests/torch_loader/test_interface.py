"""The class itself: its arguments, its device on virtual GPUs, its import and its types."""

import copy
import doctest
import inspect
import pickle

import numpy
import pytest

import devicestack as ds
from support import ROOT, in_thread, need, python


@pytest.fixture
def gpus(torch):
    with ds.testing.virtual_gpus(4, libraries=["torch"]):
        yield


def where(tensor):
    return ds.get_device_from_array(tensor).id


def test_signature_is_pytorchs_with_one_more_keyword(torch, DataLoader):
    def parameters(kind):
        found = inspect.signature(kind.__init__).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    device = "device", inspect.Parameter.KEYWORD_ONLY, None
    assert parameters(DataLoader) == [*parameters(torch.utils.data.DataLoader), device]
    assert isinstance(DataLoader[int]([1]), torch.utils.data.DataLoader)


def test_attributes_stay_the_users(torch, data, DataLoader):
    options = {"collate_fn": list, "worker_init_fn": abs, "num_workers": 1, "pin_memory": True}
    ours, theirs = (kind(range(3), **options) for kind in (DataLoader, torch.utils.data.DataLoader))
    assert list(ours) == [[0], [1], [2]]
    assert vars(ours).keys() - vars(theirs).keys() == {"device"}
    assert {name: getattr(ours, name) for name in options} == options
    for twin in (copy.copy(ours), pickle.loads(pickle.dumps(ours))):
        assert (type(twin), list(twin)) == (DataLoader, [[0], [1], [2]])


def test_argument_of_the_other_loader_says_what_to_write(DataLoader):
    with pytest.raises(TypeError, match=r"no argument 'workers'. Write num_workers=.*collate_fn="):
        DataLoader([1], workers=2, collate=list)
    ours, others = (
        set(inspect.signature(x.__init__).parameters) for x in (DataLoader, ds.DeviceLoader)
    )
    for kind, names in ((DataLoader, others - ours), (ds.DeviceLoader, ours - others)):
        for name in names:
            with pytest.raises(TypeError, match=rf"{kind.__name__} has no argument '{name}'\. \w"):
                kind([1], **{name: 1})


def test_bad_device(DataLoader, gpus):
    with pytest.raises(TypeError, match="device: "):
        DataLoader([1], device=1.5)
    with pytest.raises(ds.InvalidDeviceError, match="cdua"):
        DataLoader([1], device="cdua:0")
    with pytest.raises(ds.DeviceUnavailableError, match="cuda:7"):
        DataLoader([1], device=7)


def test_gpu_that_pytorch_lacks_is_an_error_and_auto_is_the_cpu(DataLoader, virtual):
    for specifier in (1, "cuda"):
        with pytest.raises(ds.DeviceUnavailableError, match="PyTorch cannot use"):
            DataLoader([1], device=specifier)
    assert DataLoader([1], device="auto").device is ds.DummyDevice


@pytest.mark.parametrize("workers", [0, 2])
def test_device_is_the_one_in_scope_at_construction(data, DataLoader, gpus, workers):
    with ds.device(2):
        options = {"num_workers": workers, "pin_memory": True}
        loader = DataLoader(data.Made(data.labelled, 5), 2, **options)
        assert loader.device == DataLoader([1], device="auto").device == ds.gpu(2)
    with ds.device(1):
        epochs = [list(loader), in_thread(list, loader)]
    for batches in epochs:
        assert {where(tensor) for batch in batches for tensor in batch} == {2}
        assert [x[:, -1].tolist() for x, _ in batches] == [[0, 1], [2, 3], [4]]
    assert len(iter(loader)) == 3


def test_cuda_follows_the_device_at_each_iter(DataLoader, gpus):
    loader = DataLoader([1], device="cuda")
    for gpu in (3, 1):
        with ds.DevicePool([gpu]).lease():
            assert [where(batch) for batch in loader] == [gpu]


def test_workers_run_in_a_cpu_scope(data, DataLoader, gpus):
    ds.set_default_device(2)
    with ds.steer("torch", factories=True), ds.device(1):
        dataset = data.Made(data.scope_in_force, 1)
        assert list(DataLoader(dataset, None, num_workers=1)) == [[-1, True]]
        assert list(DataLoader(dataset, None)) == [[1, False]]


@pytest.mark.parametrize("workers", [0, 1])
def test_what_moves_and_what_stays(torch, data, DataLoader, gpus, workers):
    x = torch.arange(3.0)
    graph, layer = data.Graph(x), torch.nn.Linear(1, 1)
    packed = torch.nn.utils.rnn.pack_sequence([x])
    sample = [x, x, data.Record(x, "a"), graph, layer, packed, data.Opaque(x), numpy.ones(2)]
    (batch,) = DataLoader([0], collate_fn=lambda _: sample, num_workers=workers, device=1)
    first, second, record, moved, module, packed, opaque, array = batch
    first += 1
    assert (first.tolist(), second.tolist()) == ([1, 2, 3], [0, 1, 2])
    on_gpu = first, second, record.x, moved.store["x"], module.weight, packed.data
    on_host = packed.batch_sizes, opaque.x, array, graph.store["x"], layer.weight
    assert (set(map(where, on_gpu)), set(map(where, on_host))) == ({1}, {-1})


def test_subclass_with_its_own_iterator_still_gets_the_device(torch, DataLoader, gpus):
    class Own(DataLoader):
        def _get_iterator(self):
            return iter([torch.ones(1)])

    assert [where(batch) for batch in Own([0], device=3)] == [3]


def test_subclass_that_has_set_its_own_device_keeps_it(torch, DataLoader, gpus):
    class Own(DataLoader):
        def __init__(self, dataset, device):
            self.device = device
            super().__init__(dataset)

    loader = Own([0], device := torch.device("cuda:2"))
    assert (loader.device, [where(batch) for batch in loader]) == (device, [2])


def test_docstring_example(DataLoader):
    (test,) = doctest.DocTestFinder(recurse=False).find(DataLoader, globs=locals(), module=False)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 1)


def test_import():
    script = """
        import devicestack, pytest
        with pytest.raises(ModuleNotFoundError, match="pip install torch"):
            import devicestack.torch
        print("told")
    """
    assert python(script, without=["torch"]) == "told"
    assert python("import devicestack, sys; print('torch' in sys.modules)") == "False"


def test_it_needs_neither_numpy_nor_cupy(torch):
    script = """
        import torch
        from devicestack.torch import DataLoader
        print([x[0, -1].item() for x in DataLoader(torch.ones(2, 99999), num_workers=1)])
    """
    assert python(script, without=["numpy", "cupy"]) == "[1.0, 1.0]"


TYPED = """
from typing import assert_type

import torch
from devicestack.torch import DataLoader


class Words(torch.utils.data.Dataset[str]): ...


loader = DataLoader(Words(), 2, device=torch.device("cuda"))
assert_type(loader, DataLoader[str])
assert_type(loader.dataset, torch.utils.data.Dataset[str])
theirs: torch.utils.data.DataLoader[str] = loader
DataLoader(Words(), workers=2)  # type: ignore[call-arg]
DataLoader(Words(), device=1.5)  # type: ignore[arg-type]
"""


@pytest.mark.timeout(600)
def test_types(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    report, _, status = need("mypy.api").run(["--strict", "--follow-imports=silent", "-c", TYPED])
    assert status == 0, report
