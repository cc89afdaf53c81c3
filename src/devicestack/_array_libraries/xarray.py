"""xarray: a `DataArray` or a `Variable` is its data, with labels that stay on the host.

A `Dataset` and a `DataTree` are mappings of these, which the tree walker opens.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from .._arrays.find_kind import HOST, kind_of
from .._arrays.kind import Kind, working_on
from .._core.device import Device, DummyDevice

xarray: Any = importlib.import_module("xarray")


class _Labelled(Kind):
    library = "xarray"

    def claims(self, value: object) -> bool:
        return isinstance(value, (xarray.DataArray, xarray.Variable))

    def obstacle(self, array: Any, target: Device) -> str | None:
        data = array.data
        return (kind_of(data) or HOST).obstacle(data, target)

    def copy(self, array: Any, target: Device) -> Any:
        if isinstance(array, xarray.Variable):
            data = array.data
            copy = (kind_of(data) or HOST).copy(data, target)
            return array.to_base_variable().copy(deep=False, data=copy)
        new = array._replace(self.copy(array.variable, target))
        # A coordinate that somebody has put on a GPU goes along.
        labels = array.coords.variables
        on_gpus = [name for name in labels if self.locate(labels[name]) is not DummyDevice]
        return new.assign_coords({name: self.copy(labels[name], target) for name in on_gpus})

    def add_axis(self, array: Any) -> Any:
        if isinstance(array, xarray.Variable):
            return array.set_dims(("part", *array.dims))
        with working_on(self.locate(array)):
            return array.expand_dims("part")

    def concatenate(self, arrays: Sequence[Any], axis: int) -> Any:
        first = arrays[0]
        with working_on(self.locate(first)):
            if isinstance(first, xarray.Variable):
                return xarray.Variable.concat(arrays, first.dims[axis])
            # With the default join, labels that differ would be padded with missing values.
            options = {"join": "exact", "coords": "minimal", "compat": "equals"}
            return xarray.concat(arrays, first.dims[axis], **options)


KIND = _Labelled()
