"""What is JAX's alone. `test_jax.py` runs these."""

import importlib

import numpy
import pytest

import devicestack as ds
from devicestack._arrays.find_kind import of_library


def test_registered_containers_are_trees(jax):
    @jax.tree_util.register_pytree_node_class
    class State:
        def __init__(self, weights, name):
            self.weights, self.name = weights, name

        def tree_flatten(self):
            return (self.weights,), self.name

        @classmethod
        def tree_unflatten(cls, name, children):
            return cls(*children, name)

    state = State({"w": jax.numpy.arange(4)}, "kept")
    moved, partial = ds.to_gpu([state, jax.tree_util.Partial(abs, state.weights["w"])], 2)
    assert (type(moved), moved.name, ds.check_same_device(moved, partial).id) == (State, "kept", 2)
    assert ds.check_same_device(state) is ds.DummyDevice
    assert ds.gather(ds.split_and_load(state, [0, 1]), 3).weights["w"].tolist() == [0, 1, 2, 3]


def test_sparse_array_moves_but_is_not_cut(jax):
    matrix = importlib.import_module("jax.experimental.sparse").BCOO.fromdense(jax.numpy.eye(2))
    moved = ds.to_gpu(matrix, 1)
    assert (ds.check_same_device(moved).id, moved.todense().tolist()) == (1, [[1, 0], [0, 1]])
    with pytest.raises(TypeError, match="does not show its rows"):
        ds.split_and_load(matrix, [0, 1])


def test_move_inside_grad(jax):
    on_gpu = ds.to_gpu(jax.numpy.ones(2), 1)
    value, _ = jax.value_and_grad(lambda x: ds.to_cpu(x).sum())(on_gpu)
    assert ds.placement(value) == {"": ds.cpu()}


def test_random_keys(jax):
    keys = jax.random.split(jax.random.key(0), 4)
    back = ds.gather(ds.split_and_load(keys, [1, 2]), 3)
    assert ds.get_device_from_array(back).id == 3
    assert jax.random.key_data(back).tolist() == jax.random.key_data(keys).tolist()


def test_sharded_array_is_collected(jax):
    mesh = jax.sharding.Mesh(jax.devices("gpu")[:2], "x")
    spread = jax.device_put(numpy.arange(4), jax.NamedSharding(mesh, jax.P("x")))
    for device in (-1, 0, 3):
        whole = ds.to_device({"x": spread}, device)["x"]
        assert (whole.device.id - 1, whole.tolist()) == (device, [0, 1, 2, 3])
    with pytest.raises(ds.DeviceUnavailableError, match="does not name one device"):
        ds.check_same_device(spread)


def test_replica_survives_the_donation_of_another(jax):
    first, second = ds.replicate(ds.to_gpu(jax.numpy.ones(4), 1), [1, 1])
    jax.jit(lambda x: x + 1, donate_argnums=0)(first)
    assert second.tolist() == [1] * 4


def test_devices_are_spellings_and_do_not_mix(jax):
    assert [ds.as_device(each).id for each in jax.devices("gpu")] == [0, 1, 2, 3]
    here, there = ds.replicate(jax.numpy.ones(1), [0, 1])
    with pytest.raises(ValueError, match="incompatible devices"):
        here + there


def test_integers_that_jax_would_wrap_are_refused(jax):
    with pytest.raises(OverflowError, match="jax_enable_x64"):
        of_library("jax").adopt(numpy.array([2**40]))
