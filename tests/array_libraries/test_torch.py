"""Tensors, modules and other holders, and PyTorch on virtual GPUs."""

import collections
import copy
import dataclasses
import io

import numpy
import pytest

import devicestack as ds
from support import in_thread, need, python


def places(module):
    return {str(each.device) for each in module.state_dict().values()}


def network(torch):
    return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.BatchNorm1d(4))


class Graph:
    """It keeps its tensors at some depth, and moves in place, as PyTorch Geometric's do."""

    __slots__ = ("store",)

    def __init__(self, **tensors):
        self.store = {"nodes": tensors}

    def to(self, device):
        self.store["nodes"] = {k: v.to(device) for k, v in self.store["nodes"].items()}
        return self


def test_replicas_of_a_module(torch):
    model = network(torch)
    replicas = ds.replicate({"m": model}, [0, 1, "cpu"])
    assert [places(each["m"]) for each in replicas] == [{"cuda:0"}, {"cuda:1"}, {"cpu"}]
    with torch.no_grad():
        replicas[2]["m"][0].weight += 1
    assert places(model) == {"cpu"}
    assert torch.equal(model[0].weight, replicas[1]["m"][0].weight.cpu())


def test_module_moves_in_place_unless_it_is_copied(torch):
    model = network(torch)
    model.device = torch.device("cpu")  # many remember one, which then goes stale
    assert ds.to_gpu(model, 2, copy=True) is not model
    assert places(model) == {"cpu"}
    assert ds.to_gpu(model, 1) is model
    assert (places(model), ds.get_device_from_array(model).id) == ({"cuda:1"}, 1)
    lazy = ds.replicate(torch.nn.LazyLinear(1), [2])[0]
    assert lazy(torch.ones(3).cuda(2)).device.index == 2
    empty = torch.nn.ReLU()
    assert ds.to_gpu(empty, 1) is empty


def test_weights_stay_tied_within_a_replica(torch):
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    second.weight = first.weight
    for a, b in ds.replicate((first, second), [0, 1]):
        assert a.weight is b.weight is not first.weight


def test_check_sees_inside_a_module(torch):
    model, x = network(torch), ds.to_gpu(numpy.ones(1), 1)
    with pytest.raises(ds.DeviceMismatchError, match=r"m.0.weight is on cpu, x is on cuda:1"):
        ds.check_same_device(m=model, x=x)
    model[0].cuda(1)
    with pytest.raises(ds.DeviceMismatchError, match=r"m\['net'\].1.weight is on cpu"):
        ds.check_same_device(m={"net": model})
    assert ds.check_same_device(ds.to_gpu(model, 1), x).id == 1


def test_gradients_flow_back_through_every_move(torch):
    x = torch.ones(4, requires_grad=True)
    parts = ds.split_and_load(ds.to_gpu(x, 3), [0, 1])
    sum(ds.to_cpu(each).sum() for each in ds.replicate(ds.gather(parts, 2), [0, 1])).backward()
    assert (x.grad.tolist(), x.grad.device.type) == ([2] * 4, "cpu")


def test_object_with_a_to_method(torch):
    graph = Graph(x=torch.ones(2, requires_grad=True) * 2)
    copies = ds.replicate(graph, [1, 2])
    assert [ds.check_same_device(each).id for each in (*copies, graph)] == [1, 2, -1]
    assert ds.to_gpu([graph], 3)[0].store["nodes"]["x"].device == torch.device("cuda:3")
    with pytest.raises(TypeError, match=r"Cannot cut array\['g'\]"):
        ds.split_and_load({"g": graph, "y": torch.ones(2)}, [0, 1])


def test_container_with_a_to_method_is_moved_by_it(torch):
    @dataclasses.dataclass
    class Encoding:
        ids: object
        calls: int = 0

        def to(self, device):
            return Encoding(self.ids.to(device), self.calls + 1)

    @dataclasses.dataclass
    class Mixed(Encoding):
        weights: object = None

    class InPlace(collections.UserDict):
        def to(self, device):
            self.data = {key: value.to(device) for key, value in self.items()}

    assert ds.to_gpu(Encoding(torch.ones(1)), 1).calls == 1
    assert ds.to_gpu(Encoding(numpy.ones(1)), 1).ids.device.id == 1  # no tensor: a plain tree
    mixed = ds.to_gpu(Mixed(torch.ones(1), weights=numpy.ones(1)), 1)  # `to` would leave one behind
    assert (mixed.ids.device.index, mixed.weights.device.id) == (1, 1)
    parts = ds.split_and_load(InPlace(ids=torch.arange(4)), [1, 2])
    assert [(part["ids"].device.index, len(part["ids"])) for part in parts] == [(1, 2), (2, 2)]
    assert ds.gather(parts, "cpu")["ids"].tolist() == [0, 1, 2, 3]


def test_to_method_that_leaves_an_array_behind_warns_once(torch):
    class Batch:
        def __init__(self):
            self.x, self.forgotten = torch.ones(1), torch.ones(1)

        def to(self, device):
            self.x = self.x.to(device)

    with pytest.warns(RuntimeWarning, match=r"Batch.to left its array \.forgotten") as heard:
        moved = ds.replicate(Batch(), [0, 1])
    assert (len(heard), heard[0].filename, moved[1].x.device.index) == (1, __file__, 1)


def test_placement_shows_the_attribute_that_a_module_leaves_behind(torch):
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    model[0].mask = torch.ones(1)
    assert ds.placement(ds.to_gpu(model, 1)) == {".0.weight": ds.gpu(1), ".0.mask": ds.cpu()}


def test_parameter_prints_its_gpu(torch):
    weight = ds.to_gpu(torch.nn.Linear(1, 1), 1).weight
    assert (repr(weight).count("Parameter"), "cuda:1 (virtual)" in repr(weight)) == (1, True)


def test_sparse_tensor_is_not_cut(torch):
    with pytest.raises(TypeError, match="to_dense"):
        ds.split_and_load(torch.eye(2).to_sparse(), [0, 1])


def test_pytorchs_own_containers(torch):
    packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2, 3), torch.ones(1, 3)])
    lstm = torch.nn.LSTM(3, 1)
    largest = torch.ones(2, 2).max(0)
    others = [torch.nn.ParameterDict({"w": torch.ones(1)}), torch.eye(2).to_sparse(), largest]
    packed, lstm, others = moved = ds.to_gpu((packed, lstm, others), 1)
    assert ds.check_same_device(moved).id == 1
    assert (packed.batch_sizes.device.type, type(others[2])) == ("cpu", type(largest))
    assert lstm(packed)[0].data.device == torch.device("cuda:1")
    with pytest.raises(TypeError, match="does not show its rows"):
        ds.split_and_load(packed, [0])


def test_optimizer_stays_behind_with_a_warning(torch):
    class Optimizer(torch.optim.SGD):
        pass

    optimizer = Optimizer(network(torch).parameters(), lr=1)
    optimizer.device = torch.device("cpu")  # this does not make it an array
    with pytest.warns(RuntimeWarning, match=r"tree\['o'\].param_groups\[0\]\['params'\]\[0\]"):
        ds.to_gpu({"o": optimizer})


def test_failed_move_takes_modules_back():
    torch = need("torch")
    first, second = torch.nn.Linear(10, 10), torch.nn.Sequential(*[network(torch)] * 2)
    second.append(torch.nn.Linear(100, 100))
    with ds.testing.virtual_gpus(1, memory=2000, libraries="torch"):
        with pytest.raises(torch.OutOfMemoryError) as still_held:
            ds.to_gpu([first, second])
        assert places(first) | places(second) == {"cpu"}
        assert (ds.memory_info(0).free, bool(still_held)) == (2000, True)
        with pytest.raises(TypeError, match="cannot hold"):
            ds.to_gpu([first, numpy.array(["text"])])
        assert places(first) == {"cpu"}


def test_gpu_that_pytorch_lacks(virtual):
    torch = need("torch")
    with pytest.raises(TypeError, match=r"tree\['m'\].*libraries="):
        ds.replicate({"m": torch.nn.Linear(1, 1)}, [0, 1])


def test_numpy_fallback_writes_back_and_leaves_a_module(torch):
    @ds.numpy_fallback
    def fill(model, out):
        out.numpy()[:] = 7
        return places(model).pop()

    model, out = ds.to_gpu((network(torch), torch.zeros(2)), 1)
    assert (fill(model, out), places(model), out.tolist()) == ("cpu", {"cuda:1"}, [7, 7])


OPTIMIZERS = "SGD Adam AdamW Adadelta Adafactor Adagrad Adamax ASGD NAdam RAdam RMSprop Rprop"


@pytest.mark.parametrize("optimizer", OPTIMIZERS.split())
def test_training_on_a_virtual_gpu_matches_the_cpu(torch, optimizer):
    def train(model, x):
        steps = getattr(torch.optim, optimizer)(model.parameters(), lr=0.1)
        for _ in range(3):
            steps.zero_grad()
            (model(x) - x.repeat(1, 2)).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            steps.step()
        return model[0].weight

    tree = network(torch), torch.linspace(0, 1, 16).reshape(8, 2) ** 2
    on_gpu, on_cpu = (train(*each) for each in ds.replicate(tree, [1, "cpu"]))
    assert on_gpu.device == on_gpu.grad.device == torch.device("cuda:1")
    assert torch.allclose(on_gpu.cpu(), on_cpu, atol=1e-3)
    assert not torch.allclose(on_cpu, tree[0][0].weight, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}])
def test_mixed_precision(torch, dtype, options):
    dtype, model = getattr(torch, dtype), torch.nn.Linear(2, 1).to("cuda:1")
    steps = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
    scaler, x = torch.amp.GradScaler(init_scale=2.0**18), torch.ones(4, 2, device="cuda:1")
    for _ in range(60):
        steps.zero_grad()
        with torch.autocast("cuda", dtype):
            y = model(x)
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32
        scaler.scale((y.float() - 3).square().mean()).backward()
        scaler.step(steps)
        scaler.update()
    assert (y.dtype, y.device, model.weight.grad.dtype) == (dtype, x.device, torch.float32)
    assert abs(y[0].item() - 3) < 0.5
    assert (scaler.get_scale() < 2**18) == (dtype == torch.float16)  # which overflowed at first


def test_accelerator_module_sees_the_virtual_gpus(torch):
    with ds.device(2):
        assert (torch.accelerator.device_count(), torch.accelerator.current_device_index()) == (
            4,
            2,
        )
        with torch.accelerator.device_index(1):
            assert torch.ones(1, device="cuda").device.index == 1
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(2).total_memory
        assert torch.cuda.get_device_name() == "Virtual GPU"


def test_mistakes_are_refused_as_on_hardware(torch):
    here, there, host = torch.ones(2).cuda(0), torch.ones(2, device="cuda:1"), torch.ones(2)
    for mistake in (
        lambda: here + there,
        lambda: here * host,
        lambda: torch.cat([here, there]),
        lambda: torch.nn.Linear(2, 2)(here),
        lambda: host[here.long()],
    ):
        with pytest.raises(RuntimeError, match=r"same device.*cuda:0 \(virtual\)"):
            mistake()
    for conversion in (numpy.asarray, torch.Tensor.numpy):
        with pytest.raises(TypeError, match=r"Tensor.cpu\(\)"):
            conversion(there)
    with pytest.raises(ds.DeviceUnavailableError, match="4 virtual GPUs"):
        host.cuda(4)
    allowed = [there * host.sum(), there[host.long()], there.copy_(here), there.to(torch.int8)]
    assert {each.device.index for each in allowed} == {1}
    assert host.copy_(here).device.type == "cpu"


def test_every_way_to_a_gpu(torch):
    model, data = torch.ones(1).cuda(2), numpy.ones(1)
    with ds.device(2):
        made = [torch.ones(1, device="cuda"), torch.ones(1).cuda(), torch.tensor(1.0).to("cuda")]
    with torch.device("cuda:2"):
        made += [torch.nn.Linear(1, 1).weight, torch.as_tensor(data)]
    with torch.cuda.device(2):
        made += [torch.ones(1).cuda()]
    made += [torch.nn.Linear(1, 1).to(2).bias, torch.ones(1).type_as(model), copy.deepcopy(model)]
    made += [model.new_ones(1), torch.ones_like(model), torch.as_tensor(ds.to_gpu(data, 2))]
    made += [in_thread(lambda: model + 1), torch.compile(torch.neg, fullgraph=True)(model)]
    assert [each.device for each in made] == [torch.device("cuda:2")] * len(made)
    assert repr(model) == "tensor([1.], device='cuda:2 (virtual)')"
    assert torch.tensor(1.0, device=2, requires_grad=True).is_leaf
    made[4] += 1
    assert data[0] == 1


def test_checkpoint_remembers_its_gpu(torch):
    file = io.BytesIO()
    torch.save(torch.ones(1).cuda(1), file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), place) for place in (None, "cpu", "cuda:2")]
    assert [str(each.device) for each in loaded] == ["cuda:1", "cpu", "cuda:2"]


def test_dlpack_shares_memory(torch):
    array = ds.xp.zeros(1, device=1)
    torch.from_dlpack(array).add_(1)
    assert array.tolist() == [1]


def test_pytorch_is_as_it_was_afterwards():
    torch = need("torch")
    before = torch.cuda.device_count
    with ds.testing.virtual_gpus(2, libraries=" Torch,"):
        with ds.testing.virtual_gpus(3):
            assert torch.ones(1).cuda(2).is_cuda
        tensor = torch.ones(1).cuda(1)
        assert (tensor.is_cuda, torch.cuda.device_count()) == (True, 2)
    assert (tensor.is_cuda, torch.cuda.device_count) == (False, before)
    assert not torch.overrides.has_torch_function((tensor,))


@pytest.mark.parametrize(
    ("libraries", "error", "text"),
    [(["pytorch"], ValueError, "name is 'torch'"), ([None], TypeError, "names")],
)
def test_bad_libraries(libraries, error, text):
    with pytest.raises(error, match=text), ds.testing.virtual_gpus(1, libraries=libraries):
        pass
    assert repr(ds.gpu(0)) == "<Device cuda:0>"


def test_no_library_is_imported_unasked():
    script = """
        import sys, types, numpy, devicestack as ds
        with ds.testing.virtual_gpus(2):
            tree = {"x": numpy.ones(2), "other": object(), "n": types.SimpleNamespace(a=1)}
            ds.gather(ds.split_and_load(ds.replicate(tree, [0])[0], [0, 1]))
        print({"torch", "jax", "xarray", "pydantic"} & set(sys.modules))
    """
    assert python(script) == "set()"
