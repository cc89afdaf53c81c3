"""Other libraries. Each has one file here, named as its package is, which imports that package.

The file gives `KIND`, the `Kind` of its arrays. If it also gives `followers(factories)`, `steer`
takes its name. If it gives `thread_state()` and `forget_thread_state()`, `map_devices` carries the
library's modes. It is loaded only once the program has imported the library, or has named it.
"""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from .._errors import quote

NAMES = tuple(each.name for each in pkgutil.iter_modules(__path__) if not each.name.startswith("_"))


def offered(name: str) -> list[Any]:
    """What the files of the libraries that the program has imported give under this name."""
    imported = [each for each in NAMES if sys.modules.get(each) is not None]
    files = [importlib.import_module(f"{__name__}.{each}") for each in imported]
    return [getattr(file, name) for file in files if hasattr(file, name)]


def read_name(name: str, valid: Sequence[str]) -> str:
    """A library's name as the user typed it, which must be one of `valid`. It is then imported."""
    clean = name.strip().lower()
    if clean not in valid:
        hint = " PyTorch's name is 'torch'." if "torch" in clean else ""
        hint = " Pass each name by itself." if "," in clean or " " in clean else hint
        raise ValueError(
            f"{quote(name)} is no library that is known here. The names are"
            f" {', '.join(map(repr, valid))}.{hint}"
        )
    try:
        importlib.import_module(clean)
    except ModuleNotFoundError as error:
        if error.name != clean:
            raise
        message = f"{clean} is not installed. Run `pip install {clean}`, or leave that name out."
        raise ModuleNotFoundError(message, name=clean) from None
    return clean
