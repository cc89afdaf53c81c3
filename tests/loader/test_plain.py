"""Plain sources hold none of the user's code. They load on every worker, a batch at a time."""

import threading

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader, LoaderWarning
from support import need

ROWS = [[7, 0, -1, 3], [4], [5, 5, 2]]


def pairs(torch, start=0, count=8, dtype="float32"):
    x = torch.arange(3.0 * start, 3 * (start + count)).reshape(count, 3)
    return torch.utils.data.TensorDataset(x.to(getattr(torch, dtype)), torch.arange(count) + start)


SOURCES = {
    "tensors": lambda torch, tools: pairs(torch),
    "bfloat16": lambda torch, tools: pairs(torch, dtype="bfloat16"),
    "strided": lambda torch, tools: tools.TensorDataset(torch.arange(24).reshape(3, 8).T),
    "split": lambda torch, tools: tools.random_split(pairs(torch, count=10), [8, 2])[0],
    "subsets": lambda torch, tools: tools.Subset(
        tools.Subset(pairs(torch, count=20), torch.arange(19, 0, -2)), numpy.arange(-8, 0)
    ),
    "joined": lambda torch, tools: pairs(torch, 0, 3) + pairs(torch, 3, 0) + pairs(torch, 3, 5),
    "joined arrays": lambda torch, tools: tools.ConcatDataset([numpy.arange(4), torch.arange(4)]),
}


@pytest.mark.parametrize("arrays", [None, "torch"])
@pytest.mark.parametrize("name", SOURCES)
def test_pytorchs_datasets_are_read_in_bulk_and_give_the_same_batches(name, arrays, monkeypatch):
    torch = need("torch")
    tools, options = torch.utils.data, {"batch_sampler": ROWS, "arrays": arrays}
    source = SOURCES[name](torch, tools)
    expected = list(DeviceLoader(source, transform=lambda sample: sample, **options))
    for cls in (tools.TensorDataset, tools.Subset, tools.ConcatDataset):
        monkeypatch.setattr(cls, "__getitem__", None)
    assert repr(list(DeviceLoader(source, workers=4, **options))) == repr(expected)


def test_what_cannot_be_read_in_bulk_is_read_by_samples():
    torch = need("torch")
    tools = torch.utils.data
    mixed = pairs(torch, 0, 1) + pairs(torch, 1, 1, "float64")
    ((x, _),) = DeviceLoader(mixed, batch_size=2)
    assert (x.dtype, x.tolist()) == ("float64", [[0, 1, 2], [3, 4, 5]])
    weights = torch.ones(2, requires_grad=True)
    ((batch,),) = DeviceLoader(tools.TensorDataset(weights), batch_size=2, arrays="torch")
    assert batch.requires_grad
    with pytest.raises(IndexError, match="sample 1 "):
        list(DeviceLoader(tools.Subset(pairs(torch), [0, 8]), batch_size=2))
    with pytest.raises(IndexError, match="index 8"):
        list(DeviceLoader(pairs(torch), batch_sampler=[[8]]))


def test_batch_of_a_tensor_dataset_is_its_own_and_lands_on_the_gpu(gpus):
    source = pairs(need("torch"))
    ((x, _),) = DeviceLoader(source, batch_size=8, arrays="torch")
    x.zero_()
    ((x, y),) = DeviceLoader(source, batch_size=8, device=gpus[1])
    assert (y.device.id, ds.to_cpu(x).ravel().tolist()) == (gpus[1], list(range(24)))


@pytest.mark.parametrize("source", [[1] * 9, (1,) * 9, range(9), numpy.ones(9)], ids=type)
def test_plain_source_has_all_its_workers(source):
    before = set(threading.enumerate())
    with DeviceLoader(source, workers=3, prefetch=1) as loader:
        next(running := iter(loader))
        assert len(set(threading.enumerate()) - before) == 3
        assert len(list(running)) == 8


def test_subclass_is_the_users_code_even_inside_a_plain_wrapper():
    torch = need("torch")

    class Negated(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    source = torch.utils.data.Subset(Negated(torch.arange(4)), [3, 1])
    with pytest.warns(LoaderWarning, match="one thread"):
        assert next(iter(DeviceLoader(source, batch_size=2, workers=2))).tolist() == [-3, -1]
