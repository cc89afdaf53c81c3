"""`arrays=`, PyTorch's and JAX's arrays as samples, and a `DataLoader` as the source."""

import numpy
import pytest

import devicestack as ds
from devicestack import DeviceLoader
from support import ROOT, need, python

TABLE = numpy.arange(8, dtype="f").reshape(4, 2)


@pytest.fixture
def torch():
    with ds.testing.virtual_gpus(4, libraries=[(module := need("torch")).__name__]):
        yield module


def where(array):
    return ds.get_device_from_array(array).id


@pytest.mark.parametrize("device", [-1, 1])
@pytest.mark.parametrize(
    "make",
    [
        lambda torch: {"source": TABLE, "batch_size": 4},
        lambda torch: {"source": [TABLE.astype(">f")]},
        lambda torch: {"source": list(TABLE), "batch_size": 4},
        lambda torch: {"source": torch.tensor(TABLE, requires_grad=True), "batch_size": 4},
        lambda torch: {"source": iter(torch.tensor(TABLE)), "batch_size": 4},
        lambda torch: {
            "source": list(torch.tensor(TABLE)),
            "batch_size": 4,
            "collate": torch.stack,
        },
        lambda torch: {"source": TABLE, "batch_size": 4, "collate": numpy.stack},
        lambda torch: {"source": ds.to_gpu(TABLE, 2), "batch_size": 4},
        lambda torch: {"source": torch.tensor(TABLE).to("cuda:2"), "batch_size": 4},
        lambda torch: {"source": [need("pandas").DataFrame(TABLE)]},
        lambda torch: {"source": list(need("jax.numpy").asarray(TABLE)), "batch_size": 4},
    ],
)
def test_every_array_becomes_a_tensor(torch, make, device):
    (batch,) = DeviceLoader(**make(torch), device=device, arrays=" Torch")
    assert (type(batch), batch.dtype, where(batch)) == (torch.Tensor, torch.float32, device)
    assert batch.cpu().tolist() == TABLE.tolist()


def test_gpu_tensors_that_differ_are_named(torch):
    items = [torch.ones(2).to("cuda:1"), torch.ones(3).to("cuda:1")]
    with pytest.raises(ValueError, match=r"sample 0 .*shape \(2,\).*sample 1 .*shape \(3,\)"):
        list(DeviceLoader(items, batch_size=2, device=1, arrays="torch"))


def test_trees_on_several_devices(torch):
    items = [
        {"x": torch.ones(2), "n": n, "name": "a", "day": numpy.zeros(1, "M8[D]")} for n in (0, 1)
    ]
    (step,) = DeviceLoader(items, batch_size=2, devices=[1, "cpu"], arrays="torch")
    assert [(where(each["x"]), each["n"].cpu().tolist()) for each in step] == [(1, [0]), (-1, [1])]
    assert [type(each) for each in step[0].values()] == [*[torch.Tensor] * 2, list, numpy.ndarray]


def test_packed_and_sparse_tensors_from_a_collate(torch):
    def collate(items):
        return torch.nn.utils.rnn.pack_sequence(items), torch.eye(2).to_sparse()

    items = [torch.ones(2), torch.ones(1)]
    ((packed, sparse),) = DeviceLoader(items, batch_size=2, collate=collate, arrays="torch")
    assert (packed.batch_sizes.tolist(), sparse.is_sparse) == ([2, 1], True)
    options = {"collate": lambda items: collate(items)[0], "device": 1, "arrays": "torch"}
    (packed,) = DeviceLoader(items, batch_size=2, **options)
    assert (where(packed.data), where(packed.batch_sizes)) == (1, -1)


@pytest.mark.parametrize("arrays", [None, "torch"])
@pytest.mark.parametrize("device", [-1, 1])
def test_bfloat16_keeps_its_bits(torch, arrays, device):
    data = torch.randn(4, 3).bfloat16()
    for source, size in ((data, 4), (list(data), 4), ([data], None), (iter(data), 4)):
        (batch,) = DeviceLoader(source, batch_size=size, device=device, arrays=arrays)
        assert (batch.dtype, where(batch)) == (torch.bfloat16, device)
        assert torch.equal(batch.cpu(), data)


def test_bfloat16_on_a_gpu_that_pytorch_lacks(virtual):
    data, _ = need("torch").tensor([[1.5], [2.5]]).bfloat16(), need("ml_dtypes")
    (batch,) = DeviceLoader(list(data), batch_size=2, device=1)
    assert (batch.dtype.name, where(batch), batch.get().tolist()) == ("bfloat16", 1, data.tolist())


def test_tensors_that_differ(torch):
    (batch,) = DeviceLoader([torch.ones(1).int(), torch.full((1,), 0.5)], batch_size=2)
    assert batch.tolist() == [[1], [0.5]]
    for odd, text in (
        (torch.ones(2), r"shape \(2,\)"),
        (torch.ones(1).bfloat16(), "bfloat16"),
        (torch.ones(1).to("cuda:1"), "on .*cuda:1"),
    ):
        with pytest.raises(ValueError, match=f"sample 1 has .*{text}.*collate="):
            list(DeviceLoader([torch.ones(1), odd], batch_size=2, arrays="torch"))


def test_what_cannot_become_a_tensor_is_refused(virtual):
    need("torch")
    with pytest.raises(TypeError, match=r"batch\['x'\] has missing values"):
        list(DeviceLoader([{"x": numpy.ma.array([1], mask=[True])}], arrays="torch"))
    with pytest.raises(ds.DeviceUnavailableError, match="libraries="):
        DeviceLoader(TABLE, device=1, arrays="torch")


def test_jax():
    need("jax"), need("torch")
    script = """
        import jax, numpy, pytest, torch, devicestack as ds
        with ds.testing.virtual_gpus(2, libraries=["jax"]):
            for device in (-1, 1):
                items = [(numpy.ones(2), torch.ones(1).bfloat16(), n) for n in (3, 4)]
                (batch,) = ds.DeviceLoader(items, batch_size=2, device=device, arrays="jax")
                assert all(isinstance(each, jax.Array) for each in batch)
                assert {ds.get_device_from_array(each).id for each in batch} == {device}
                print([each.dtype.name for each in batch], batch[2].tolist())
                with pytest.raises(OverflowError, match="jax_enable_x64"):
                    list(ds.DeviceLoader([2**40], batch_size=1, device=device, arrays="jax"))
    """
    assert python(script).splitlines() == ["['float32', 'bfloat16', 'int32'] [3, 4]"] * 2


def test_dataloader_as_the_source():
    need("torch")
    script = """
        import torch, devicestack as ds
        data = torch.utils.data.TensorDataset(torch.arange(6.0), torch.arange(6))
        theirs = torch.utils.data.DataLoader(data, 2, num_workers=1, persistent_workers=True)
        loader = ds.DeviceLoader(theirs, arrays="torch")
        print(next(iter(loader))[0].is_shared(), [y.tolist() for _, y in loader])
    """
    assert python(script) == "True [[0, 1], [2, 3], [4, 5]]"


@pytest.mark.gpu
def test_tensors_are_safe_on_pytorchs_own_stream(real):
    torch = need("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    rows, sums = numpy.repeat(numpy.arange(30), 300).reshape(30, 300), []
    with ds.device(0), torch.cuda.stream(torch.cuda.Stream()):
        for batch in DeviceLoader(rows, batch_size=1, arrays="torch"):
            torch.cuda._sleep(10_000_000)
            sums.append(batch.sum())
        assert [each.item() for each in sums] == [300 * n for n in range(30)]


TYPED = """
from typing import Any, NamedTuple, assert_type

import devicestack as ds


class Batch(NamedTuple):
    size: int


def collate(items: list[int]) -> Batch:
    return Batch(len(items))


for batch in ds.DeviceLoader(range(4), batch_size=2, collate=collate, on_error="skip"):
    assert_type(batch, Batch)
for step in ds.DeviceLoader(range(4), batch_size=2, collate=collate, devices="0,1"):
    assert_type(step, list[Batch])
for unknown in ds.DeviceLoader(range(4), collate=collate, convert=abs):
    assert_type(unknown, Any)
assert_type(ds.per_worker(lambda: Batch(1)), Batch)
ds.DeviceLoader([1], arrays="numpy")  # type: ignore[call-overload]
"""


@pytest.mark.timeout(600)
def test_typed_collate_gives_typed_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(ROOT / "src"))
    report, _, status = need("mypy.api").run(["--strict", "--follow-imports=silent", "-c", TYPED])
    assert status == 0, report
