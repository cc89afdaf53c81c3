"""A FastAPI service that shares its GPUs between requests.

Serve it from this folder with `uvicorn service:app`. With no GPU it uses the CPU.
"""

import asyncio
import contextlib
from typing import Annotated

from fastapi import Depends, FastAPI, HTTPException

import devicestack as ds

pool = ds.DevicePool("all", per_device=2)
app = FastAPI()
app.state.patience = 30  # seconds that a request waits for a slot


async def lease():
    """It must be `async def`: FastAPI runs a plain `def` in a context that it throws away."""
    async with contextlib.AsyncExitStack() as exits:
        try:  # only the entry, since an endpoint may raise a TimeoutError of its own
            device = await exits.enter_async_context(pool.lease(app.state.patience))
        except TimeoutError:
            raise HTTPException(503, "Every GPU is busy. Try again later.") from None
        yield device


Leased = Annotated[ds.Device, Depends(lease)]


@app.get("/load")
async def load():
    return {"busy": {str(each): n for each, n in pool.busy.items()}, "waiting": pool.waiting}


def infer(device):
    """Stands for your model. It calls CuPy directly, and knows nothing of scopes."""
    module = ds.get_array_module(device.xp.empty(0))
    return {"asked": str(device), "landed": str(ds.get_device_from_array(module.zeros(16)))}


@app.get("/async")
async def async_endpoint(device: Leased):
    infer(device)
    await device.wait()  # other requests run here, on their own GPUs
    return infer(device)


@app.get("/offloaded")
async def offloaded_endpoint(device: Leased):
    return await asyncio.to_thread(infer, device)


@app.get("/sync")
def sync_endpoint(device: Leased):
    return infer(device)
