"""Check a loader's arguments."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import Any

from .. import _backends
from .._arrays.find_kind import of_library
from .._arrays.kind import Kind
from .._checks import as_integer, check_callable, check_integer, check_timeout
from .._core.choice import as_device, existing
from .._core.device import Device
from .._errors import quote, type_name
from .._hardware.device_lists import device_list
from .batch.failures import OnError


def check_word(name: str, value: Any, valid: tuple[str, ...], other: str = "") -> str:
    word = value.strip().lower() if isinstance(value, str) else None
    if word not in valid:
        choices = [*map(repr, valid), *filter(None, [other])]
        listed = f"{', '.join(choices[:-1])} or {choices[-1]}"
        raise ValueError(f"{name} must be {listed}, not {quote(value)}")
    return word


def check_flag(name: str, value: object) -> bool:
    if type(value).__name__ not in ("bool", "bool_") and as_integer(value) not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {type_name(value)} {quote(value)}")
    return bool(value)


def check_function(name: str, function: Any) -> Any:
    if function is not None:
        check_callable(name, function)
    return function


def check_devices(device: Any, devices: Any) -> list[Device]:
    if device is not None and devices is not None:
        raise ValueError("Pass device or devices, not both.")
    if devices is not None:
        found = device_list(devices)
    else:
        try:
            found = [existing(as_device(device))]
        except TypeError as error:
            raise TypeError(f"device: {error}") from None
    if any(each.id >= 0 for each in found):
        _backends.active.require_cupy("A `DeviceLoader` onto a GPU")
    return found


def check_arrays(arrays: object, devices: list[Device]) -> Kind | None:
    if arrays is None:
        return None
    library = of_library(check_word("arrays", arrays, ("torch", "jax"), "None"))
    for device in devices:
        library.check(device)
    return library


def check_on_error(on_error: Any) -> OnError | None:
    if callable(on_error):
        return on_error  # type: ignore[no-any-return]
    word = check_word("on_error", on_error, ("raise", "skip"), "a function f(position, error)")
    return _log if word == "skip" else None


def _log(position: Any, error: Exception) -> None:
    logger = logging.getLogger("devicestack.loader")
    logger.warning("Skipped sample %s: %s: %s", position, type(error).__name__, error)


def check_combination(**given: object) -> None:
    """Each argument is true if that option was given."""
    if given["drop_last"] and not (given["batch_size"] or given["batch_sampler"]):
        raise ValueError("drop_last needs batch_size: without it, each item is a whole batch.")
    reasons = {
        "shuffle": "it sets the order itself",
        "shard": "ranks could draw different orders. Use a sampler that shards by itself",
    }
    batching = dict.fromkeys(("sampler", "batch_size", "drop_last"), "it makes the batches itself")
    for name, others in (("sampler", reasons), ("batch_sampler", reasons | batching)):
        for other, reason in others.items():
            if given[name] and given[other]:
                raise ValueError(f"{name} does not combine with {other}: {reason}.")
    if given["shuffle"] and given["several_shards"] and not given["seed"]:
        raise ValueError("shuffle with shard needs a seed, the same one on every rank.")


def check_wait(timeout: object) -> float | None:
    if (seconds := check_timeout(timeout)) == 0:  # which is "for ever" to `DataLoader`
        raise ValueError("timeout must be above 0, or None to wait for ever, not 0")
    return seconds


def check_processes(processes: object) -> bool | str:
    if processes and os.name != "posix":
        raise ValueError(
            "processes= does not work on Windows. Pass thread_safe=True if threads may share your"
            " code, or make a DataLoader the source."
        )
    if isinstance(processes, str):
        import multiprocessing

        methods = tuple(multiprocessing.get_all_start_methods())
        return check_word("processes", processes, methods, "True")
    if (as_integer(processes) or 0) > 1:
        raise TypeError(
            f"processes must be True, False or a start method, not {processes}. To have that many,"
            f" pass processes=True, workers={processes}."
        )
    return check_flag("processes", processes)


def check_shard(shard: object) -> tuple[int, int] | None:
    """The checked `(index, count)`, or None for "auto"."""
    if shard is None:
        return 0, 1
    if isinstance(shard, str) and shard.strip().lower() == "auto":
        return None
    if isinstance(shard, str) or not isinstance(shard, Sequence) or len(shard) != 2:
        kind = ValueError if isinstance(shard, Sequence) else TypeError
        raise kind(f"shard must be (index, count), 'auto' or None, not {quote(shard)}")
    index = check_integer("shard's index", shard[0], 0)
    count = check_integer("shard's count", shard[1], 1)
    if index >= count:
        raise ValueError(f"shard's index must be below its count, but shard={quote(shard)}")
    return index, count
