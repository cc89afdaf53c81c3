"""CuPy, PyTorch and JAX: which GPUs each can use, and how to try it on one."""

from __future__ import annotations

import contextlib
import importlib
import importlib.metadata
import importlib.util
import os
from typing import Any

from .. import _backends
from .._backends.cuda.diagnosis import INSTALL
from .._steer import steer


class Library:
    """One library. Making it imports nothing; `probe` does."""

    name: str
    package: str
    fix: str  # for a kernel that fails

    def __init__(self) -> None:
        self.module: Any = None
        self.gpus: list[int] = []
        self.reason: str | None = None  # why it can use no GPU

    def version(self) -> str | None:
        found = importlib.metadata.distributions(name=self.package)
        return next((each.version for each in found), None)

    def probe(self) -> None:
        """Find `gpus`, or the `reason` why there are none."""
        try:
            if importlib.util.find_spec(self.package) is None:
                self.reason = "it is not installed"
            else:
                self.gpus = self._find_gpus()
        except Exception as error:  # a broken install can raise anything
            self.reason = first_line(error)

    def _find_gpus(self) -> list[int]:
        raise NotImplementedError

    def following_scopes(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def allocate(self) -> Any:
        """A new array, wherever the plain library puts one."""
        raise NotImplementedError

    def double(self, numbers: list[int]) -> Any:
        """An array of twice these numbers, which a kernel has computed."""
        raise NotImplementedError


class CuPy(Library):
    name, package, fix = "CuPy", "cupy", INSTALL

    def version(self) -> str | None:
        return str(_backends.cuda.cupy.__version__) if _backends.cuda.load_cupy() else None

    def probe(self) -> None:
        super().probe()
        if self.reason is not None:
            self.reason += ', so "auto" and num_gpus() need steer("torch")'

    def _find_gpus(self) -> list[int]:
        self.module = _backends.cuda.cupy
        return list(range(_backends.cuda.count()))

    def allocate(self) -> Any:
        return self.module.empty(1)

    def double(self, numbers: list[int]) -> Any:
        # The cache on disk could hide a missing compiler, so the source is new each time.
        source = f"y = 2 * x /* {os.urandom(8).hex()} */"
        kernel = self.module.ElementwiseKernel("int32 x", "int32 y", source, "devicestack_check")
        return kernel(self.module.asarray(numbers, "int32"))


class PyTorch(Library):
    name, package = "PyTorch", "torch"
    fix = "Install a build of PyTorch that supports this GPU and this driver."

    def _find_gpus(self) -> list[int]:
        self.module = importlib.import_module("torch")
        self.module.cuda.init()  # its error says what is missing
        return list(range(self.module.cuda.device_count()))

    def allocate(self) -> Any:
        return self.module.empty(1, device="cuda")

    def double(self, numbers: list[int]) -> Any:
        return self.module.tensor(numbers, device="cuda") * 2


class Jax(Library):
    name, package = "JAX", "jax"
    fix = "Install the jax[cuda12] or jax[cuda13] that this driver supports."

    def _find_gpus(self) -> list[int]:
        if importlib.util.find_spec("jax_plugins") is None:
            self.reason = "its CUDA plugin is not installed"
            return []
        # JAX would otherwise take three quarters of every GPU, which others may be using.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.module = importlib.import_module("jax")
        return [each.local_hardware_id for each in self.module.local_devices(backend="gpu")]

    def following_scopes(self) -> contextlib.AbstractContextManager[object]:
        return steer("jax")

    def allocate(self) -> Any:
        return self.module.numpy.ones(1)

    def double(self, numbers: list[int]) -> Any:
        return self.module.numpy.asarray(numbers) * 2


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
