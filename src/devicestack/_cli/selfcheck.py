"""Run nested scopes in threads and tasks on every device, and see where arrays land."""

from __future__ import annotations

import asyncio
import functools
import importlib.util
import threading
from collections.abc import Callable
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice, from_id
from .._core.resolve import get_device, get_device_from_array
from .._hardware.gpus import current_gpu
from .._threads.subclasses import ThreadPoolExecutor
from .libraries import Library, first_line

Check = dict[str, Any]
Look = Callable[[str, Device], Check]
Pairs = list[tuple[Device, Device]]


def run(libraries: list[Library], kernels: bool) -> dict[str, Any]:
    """Check each library that has a GPU. If none has, check the virtual GPUs or the CPU alone."""
    usable = [each for each in libraries if each.gpus]
    checks: list[Check] = []
    tried: list[Check] = []
    for library in usable:
        with library.following_scopes():
            checks += _placement(library.name, library.gpus, library.allocate)
            tried += [_try_kernel(library, from_id(gpu)) for gpu in library.gpus if kernels]
    count = _backends.active.count()
    if not usable:
        checks += _placement("NumPy", list(range(count)), _allocate_virtual)
    gaps = [] if count else ["placement on a GPU, because none is usable."]
    if not usable and not _has_numpy():
        gaps.append("real arrays, because NumPy is not installed. Only the devices were compared.")
    if usable and not kernels:
        gaps.append("kernels, because of --no-kernels.")
    ok = all(each["ok"] for each in (*checks, *tried))
    return {"checks": checks, "kernels": tried, "not_checked": gaps, "ok": ok}


def _try_kernel(library: Library, gpu: Device) -> Check:
    """Allocation needs only the driver. A kernel needs code that suits this GPU too."""
    try:
        with gpu:
            found = library.double([1, 2, 3]).tolist()
        error = None if found == [2, 4, 6] else f"doubling [1, 2, 3] gave {found}"
    except Exception as failure:
        error = first_line(failure)
    return {"library": library.name, "device": str(gpu), "ok": error is None, "error": error}


def _has_numpy() -> bool:
    return importlib.util.find_spec("numpy") is not None


def _allocate_virtual() -> Any:
    # The plain module, not `xp`, which would put a wrong thread right by itself.
    return _backends.active.memory().module.empty(1) if _has_numpy() else None


def _placement(library: str, gpus: list[int], allocate: Callable[[], Any]) -> list[Check]:
    devices = [*map(from_id, gpus), DummyDevice]
    # Each device is paired with the next one, which is entered inside it.
    pairs = list(zip(devices, devices[1:] + devices[:1], strict=True))
    look = functools.partial(_look, library, allocate)
    return _in_threads(pairs, look) + asyncio.run(_in_tasks(pairs, look))


def _look(library: str, allocate: Callable[[], Any], where: str, asked: Device) -> Check:
    reported = get_device()
    if reported is DummyDevice:
        landed = get_device_from_array(import_numpy().empty(1)) if _has_numpy() else reported
    else:
        landed = current_gpu() if (array := allocate()) is None else get_device_from_array(array)
    names = {"asked": str(asked), "reported": str(reported), "landed": str(landed)}
    return {"library": library, "where": where, **names, "ok": asked == reported == landed}


def _in_threads(pairs: Pairs, look: Look) -> list[Check]:
    together = threading.Barrier(len(pairs))

    def work(outer: Device, inner: Device) -> list[Check]:
        try:
            with outer:
                with inner:
                    together.wait()
                    nested = look("thread, inner scope", inner)
                return [nested, look("thread, after inner scope", outer)]
        except threading.BrokenBarrierError:  # another thread has the real error
            return []
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(len(pairs)) as pool:
        jobs = [pool.submit(work, *pair) for pair in pairs]
        return [check for job in jobs for check in job.result()]


async def _in_tasks(pairs: Pairs, look: Look) -> list[Check]:
    async def work(outer: Device, inner: Device) -> list[Check]:
        with outer:
            with inner:
                await asyncio.sleep(0)
                nested = look("task, inner scope", inner)
            await asyncio.sleep(0)
            after = look("task, after inner scope", outer)
            return [nested, after, await asyncio.to_thread(look, "task, in to_thread", outer)]

    results = await asyncio.gather(*(work(*pair) for pair in pairs))
    return [check for result in results for check in result]
