"""pydantic's, xarray's and Dask's objects, and those that nobody can move."""

import collections
import functools
import logging
import typing
import warnings

import numpy
import pytest
from numpy.testing import assert_array_equal

import devicestack as ds
from support import need

TABLE = numpy.arange(8.0).reshape(4, 2)


@pytest.fixture
def xarray():
    return need("xarray")


@pytest.fixture
def labelled(xarray):
    labels = {"time": list("abcd"), "height": ("time", [1, 2, 3, 4]), "site": "north"}
    return xarray.DataArray(TABLE, labels, ("time", "x"), "rain", {"units": "mm"})


def test_pydantic_model_keeps_all_that_it_held(gpus):
    pydantic = need("pydantic")

    class Inner(pydantic.RootModel):
        root: typing.Any

    class Request(pydantic.BaseModel, frozen=True, extra="allow", arbitrary_types_allowed=True):
        x: numpy.ndarray = pydantic.Field(alias="X")
        inner: Inner
        size: int = 3
        _cache: object = pydantic.PrivateAttr(default_factory=lambda: TABLE)

    request = Request(X=TABLE, inner=Inner([TABLE]), more=TABLE)
    moved = ds.to_gpu(request, gpus[1])
    assert (type(moved), moved.size, moved.x.device.id) == (Request, 3, gpus[1])
    assert moved.x is moved.inner.root[0] is moved.more is moved._cache
    assert moved.model_fields_set == request.model_fields_set
    assert request.x is request.more is request._cache is request.inner.root[0] is TABLE
    with pytest.raises(ds.DeviceMismatchError, match=r"a.x is on cpu, b.x is on cuda"):
        ds.check_same_device(a=request, b=moved)
    assert_array_equal(ds.gather(ds.split_and_load(request, [gpus[1], -1]), -1).more, TABLE)


def test_pydantic_1_model(virtual):
    with warnings.catch_warnings(action="ignore"):  # it complains of Python 3.14
        base = need("pydantic.v1").BaseModel
    model = type("Old", (base,), {"__annotations__": {"x": typing.Any}})(x=TABLE)
    assert ds.to_gpu(model, 1).x.device.id == 1
    assert model.x is TABLE


def test_data_array_is_where_its_data_is(gpus, xarray, labelled):
    moved = ds.to_gpu(labelled, gpus[1])
    assert isinstance(moved.data, gpus.module.ndarray)
    assert ds.get_device_from_array(moved).id == ds.get_device(moved.variable).id == gpus[1]
    assert ds.to_gpu(moved, gpus[1]) is moved
    assert labelled.data is TABLE
    xarray.testing.assert_identical(ds.to_cpu(moved), labelled)
    assert ds.to_gpu(labelled.variable, gpus[2]).data.device.id == gpus[2]


def test_coordinate_on_a_gpu_goes_along(virtual, xarray, labelled):
    moved = ds.to_gpu(labelled, 1).assign_coords(
        height=("time", ds.to_gpu(labelled.height.data, 1))
    )
    xarray.testing.assert_identical(ds.to_cpu(moved), labelled)


def test_dataset_and_data_tree(gpus, xarray, labelled):
    dataset = xarray.Dataset({"rain": labelled, "n": ("x", [1, 2])}, {"unused": [5]}, {"by": "me"})
    dataset.encoding["source"] = "kept"
    tree = xarray.DataTree.from_dict({"/": dataset, "/child": labelled.to_dataset()}, name="top")
    for original in (dataset, tree):
        moved = ds.to_gpu(original, gpus[1])
        assert ds.check_same_device(moved).id == gpus[1]
        back = ds.to_cpu(moved)
        xarray.testing.assert_identical(back, original)
        assert back.encoding == original.encoding
        assert ds.check_same_device(original) is ds.DummyDevice
    with pytest.raises(TypeError, match=r"tree\['text'\].*cannot hold"):
        ds.to_gpu(dataset.assign(text=("x", ["a", "b"])))


def test_variables_of_a_dataset(virtual, xarray, labelled):
    variables = xarray.Dataset({"a": labelled}).data_vars
    moved = ds.to_gpu(variables, 1)
    assert (type(moved), ds.placement(moved)) == (type(variables), {"['a']": ds.gpu(1)})


def test_labels_are_cut_and_joined(virtual, xarray, labelled):
    for original in (labelled, labelled.to_dataset().assign_attrs(by="me"), labelled.variable):
        parts = ds.split_and_load(original, [1, 2])
        assert [ds.check_same_device(part).id for part in parts] == [1, 2]
        xarray.testing.assert_identical(ds.to_cpu(parts[1]), original.isel(time=slice(2, 4)))
        for target in (-1, 3):
            xarray.testing.assert_identical(ds.to_cpu(ds.gather(parts, target)), original)
    sums = [part.sum() for part in ds.split_and_load(labelled, "cpu cpu")]
    assert ds.gather(sums).values.tolist() == [6, 22]


def test_dask_array_is_where_its_chunks_are(virtual, xarray):
    dask = need("dask.array")
    with ds.device(1):
        lazy = dask.from_array(ds.to_gpu(TABLE), chunks=2, asarray=False)
    assert ds.get_device_from_array(lazy).id == 1
    assert ds.get_device_from_array(xarray.DataArray(lazy)).id == 1
    assert ds.get_device_from_array(dask.ones(2)) is ds.DummyDevice
    with pytest.raises(TypeError, match=r"\.compute\(\)"):
        ds.to_cpu(lazy)


@pytest.mark.parametrize(
    ("base", "fill", "path"),
    [
        (object, lambda box: setattr(box, "inner", {"w": [TABLE]}), r".inner\['w'\]\[0\]"),
        (collections.deque, lambda box: box.append(TABLE), r"\[0\]"),
    ],
)
def test_leaf_that_holds_arrays_warns_once_for_its_class(virtual, base, fill, path):
    class Box(base):
        pass

    box = Box()
    fill(box)
    ds.to_cpu([box])  # nothing stays behind
    with pytest.warns(RuntimeWarning, match=rf"tree\[0\]{path} is an array.*Box") as caught:
        assert ds.to_gpu([box, TABLE, box])[0] is box
        ds.to_gpu([box])
    assert [each.filename for each in caught] == [__file__]


def test_leaves_that_hold_no_array_pass_in_silence(virtual):
    class Settings:
        @property
        def broken(self):
            raise AssertionError("a property has run")

    settings = Settings()
    vars(settings).update(itself=settings, scale=numpy.float32(1), module=numpy)
    others = [logging.getLogger(), numpy.random.default_rng(), functools.partial(abs, 1), {1}]
    tree = [settings, Settings, ds.gpu(1), ds.xp, numpy.dtype("f"), len, *others]
    assert ds.to_gpu(tree) is tree
