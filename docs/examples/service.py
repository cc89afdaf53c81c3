"""A FastAPI service that spreads requests over GPUs.

Serve it from this folder with `uvicorn service:app`. With no GPU it uses the CPU.
"""

import asyncio
import itertools
from typing import Annotated

from fastapi import Depends, FastAPI

import devicestack as ds

patch = ds.patch_threads()  # so that scopes reach FastAPI's own threads
app = FastAPI()
turns = itertools.cycle(ds.try_all_gpus())


async def on_next_device():
    """It must be `async def`: FastAPI runs a plain `def` in a context that it throws away."""
    with ds.device(next(turns), stream="new") as device:
        yield device


Assigned = Annotated[ds.Device, Depends(on_next_device)]


def infer(device):
    """Stands for your model. It calls CuPy directly, and knows nothing of scopes."""
    module = ds.get_array_module(device.xp.empty(0))
    return {
        "asked": str(device),
        "landed": str(ds.get_device_from_array(module.zeros(16))),
        "stream": module.cuda.get_current_stream().ptr if hasattr(module, "cuda") else None,
    }


@app.get("/async")
async def async_endpoint(device: Assigned):
    result = infer(device)
    await device.wait()  # other requests run here, on their own GPUs and streams
    return {**infer(device), "stream_before": result["stream"]}


@app.get("/offloaded")
async def offloaded_endpoint(device: Assigned):
    return await asyncio.to_thread(infer, device)


@app.get("/sync")
def sync_endpoint(device: Assigned):
    return infer(device)
