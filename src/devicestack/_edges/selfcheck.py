"""Run nested scopes in threads and tasks on every device, and see where arrays land."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

from .. import _backends
from .._checks import import_numpy
from .._core.device import Device, DummyDevice
from .._core.resolve import get_device, get_device_from_array
from .._hardware.gpus import current_gpu, try_all_gpus
from .._threads.pool import ThreadPoolExecutor

Check = dict[str, Any]


def run() -> dict[str, Any]:
    gpus = [each for each in try_all_gpus() if each.id >= 0]
    devices = [*gpus, DummyDevice]
    # Each device is paired with the next one, which is entered inside it.
    pairs = list(zip(devices, devices[1:] + devices[:1], strict=True))
    checks = _in_threads(pairs) + asyncio.run(_in_tasks(pairs))
    gaps = [] if gpus else ["placement on a GPU, because none is usable."]
    if not _has_numpy():
        gaps.append("real arrays, because NumPy is not installed. Only the devices were compared.")
    return {"checks": checks, "not_checked": gaps, "ok": all(check["ok"] for check in checks)}


def _has_numpy() -> bool:
    try:
        return import_numpy() is not None
    except ImportError:
        return False


def _check(where: str, asked: Device) -> Check:
    reported = get_device()
    if not _has_numpy():
        landed = current_gpu() if reported.id >= 0 else reported
    else:
        # The plain module, not `xp`, which would put a wrong thread right by itself.
        module = _backends.active.memory().module if reported.id >= 0 else import_numpy()
        landed = get_device_from_array(module.empty(1))
    names = {"asked": str(asked), "reported": str(reported), "landed": str(landed)}
    return {"where": where, **names, "ok": asked == reported == landed}


def _in_threads(pairs: list[tuple[Device, Device]]) -> list[Check]:
    together = threading.Barrier(len(pairs))

    def work(outer: Device, inner: Device) -> list[Check]:
        try:
            with outer:
                with inner:
                    together.wait()
                    nested = _check("thread, inner scope", inner)
                return [nested, _check("thread, after inner scope", outer)]
        except threading.BrokenBarrierError:  # another thread has the real error
            return []
        except BaseException:
            together.abort()
            raise

    with ThreadPoolExecutor(len(pairs)) as pool:
        jobs = [pool.submit(work, *pair) for pair in pairs]
        return [check for job in jobs for check in job.result()]


async def _in_tasks(pairs: list[tuple[Device, Device]]) -> list[Check]:
    async def work(outer: Device, inner: Device) -> list[Check]:
        with outer:
            with inner:
                await asyncio.sleep(0)
                nested = _check("task, inner scope", inner)
            await asyncio.sleep(0)
            after = _check("task, after inner scope", outer)
            return [nested, after, await asyncio.to_thread(_check, "task, in to_thread", outer)]

    results = await asyncio.gather(*(work(*pair) for pair in pairs))
    return [check for result in results for check in result]
