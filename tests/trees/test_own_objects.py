"""Objects that move themselves, and arrays that look like trees."""

import dataclasses
import types

import numpy
import pytest

import devicestack as ds
from support import need


class Scale:
    """It moves in place, as the manual's does."""

    def __init__(self, device):
        self.weight = ds.to_device(numpy.ones(3), device)

    def __to_device__(self, device):
        self.weight = ds.to_device(self.weight, device)
        return self


class Slotted:
    __slots__ = ("weight",)
    __init__, __to_device__ = Scale.__init__, Scale.__to_device__


@dataclasses.dataclass(init=False)
class Record(Scale):
    """Its array is no field."""


class Convertible(Scale):
    def __array__(self, dtype=None, copy=None):
        return ds.to_cpu(self.weight)


class Model:
    def __init__(self, device):
        self.layers = types.MappingProxyType({"first": [Convertible(device)]})

    def __to_device__(self, device):
        ds.to_device(self.layers, device)
        return self


@pytest.mark.parametrize("cls", [Scale, Slotted, Record, Convertible, Model])
def test_every_call_looks_inside(gpus, cls):
    gpus.need(3)
    layer, x = cls(2), ds.to_gpu(numpy.ones(3), 1)
    with pytest.raises(ds.DeviceMismatchError, match=r"layer.*\.weight is on cuda:2.*x is on"):
        ds.check_same_device(layer=layer, x=x)
    assert ds.get_device_from_array({"net": [layer]}) == ds.gpu(2)
    assert ds.get_array_module(layer) is gpus.module
    assert set(ds.placement([layer]).values()) == {ds.gpu(2)}
    assert ds.check_same_device(layer=ds.to_gpu(layer, 1), x=x) == ds.gpu(1)
    assert ds.get_array_module(ds.to_cpu(layer)) is numpy


def test_only_the_objects_own_arrays_count(computing_gpus):
    need("scipy")
    gpus = computing_gpus
    table = ds.cache_per_device(lambda: ds.xp.ones(1))
    table()
    with ds.device(gpus[1]):
        layer, knots = Scale(None), ds.xp.arange(4.0)
        layer.spline = ds.xp.scipy.interpolate.CubicSpline(knots, knots)
        layer.table, layer.raw_device = table, knots.device
    assert ds.check_same_device(layer, knots).id == gpus[1]
    assert set(ds.placement(layer).values()) == {ds.gpu(gpus[1])}


def test_object_with_no_arrays_goes_with_any_device(gpus):
    empty = type("Settings", (), {"__to_device__": lambda self, device: self})()
    assert ds.check_same_device(empty, ds.to_gpu(numpy.ones(1), gpus[1])).id == gpus[1]


def test_numpy_fallback_follows_the_object_and_leaves_it_where_it_is(gpus):
    layer = Scale(gpus[1])
    doubled = ds.numpy_fallback(lambda layer: numpy.asarray(layer.weight) * 2)(layer)
    assert (doubled.device.id, layer.weight.device.id) == (gpus[1], gpus[1])
    ds.numpy_fallback(lambda layer: layer.weight.fill(5))(layer)
    assert [each.tolist() for each in ds.to_cpu([doubled, layer.weight])] == [[2] * 3, [5] * 3]


def test_object_goes_back_if_the_rest_of_the_tree_does_not_fit():
    with ds.testing.virtual_gpus(2, memory=1000):
        layer = Scale(0)
        with pytest.raises(MemoryError):
            ds.to_gpu([layer, numpy.ones(1000)], 1)
        assert layer.weight.device.id == 0


def test_it_is_neither_cut_nor_joined(virtual):
    with pytest.raises(TypeError, match=r"array\['m'\]: .* does not show its rows"):
        ds.split_and_load({"x": numpy.ones(2), "m": Scale(1)}, [1, 2])
    with pytest.raises(TypeError, match=r"parts\[0\]\[0\]: .* does not show its rows"):
        ds.gather([[Scale(1)], [Scale(2)]], 0)


def test_array_module_of_a_device(gpus):
    with ds.device(gpus[1]) as device:
        assert ds.get_array_module(ds.cpu()) is numpy
    assert ds.get_array_module(device) is ds.get_array_module(numpy.ones(1), device) is gpus.module


@dataclasses.dataclass
class Lazy:
    source: object
    shape: tuple = (2,)

    def __array__(self, dtype=None, copy=None):
        return numpy.zeros(2)


def test_record_that_is_an_array_moves_only_if_it_holds_its_data(gpus):
    with pytest.raises(TypeError, match=r"tree\[0\].*Lazy on cpu.*numpy.asarray"):
        ds.to_gpu([Lazy("a file")])
    assert ds.to_gpu(Lazy(numpy.zeros(2)), gpus[1]).source.device.id == gpus[1]


def test_zarr_is_refused_with_the_fix(virtual, tmp_path):
    group = need("zarr").open_group(tmp_path, mode="w")
    array = group.create_array("x", data=numpy.arange(4))
    for tree, path in ((array, "tree"), ({"a": array}, r"tree\['a'\]"), (group, r"tree\['x'\]")):
        with pytest.raises(TypeError, match=rf"{path} to cuda:1.*zarr.Array.*numpy.asarray"):
            ds.to_gpu(tree, 1)
        assert ds.to_cpu(tree) is tree
    with pytest.raises(ds.DeviceMismatchError, match="z is on cpu"):
        ds.check_same_device(z=array, x=ds.gpu(1).xp.ones(1))
    assert ds.placement([array]) == {"[0]": ds.cpu()}
    assert [part.tolist() for part in ds.split_and_load(array, [1, 2])] == [[0, 1], [2, 3]]
