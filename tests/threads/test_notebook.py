"""A real IPython kernel, over simulated GPUs and a local socket file."""

from support import installed, need_simulator, python

SCRIPT = """
    import sys
    from jupyter_client.manager import KernelManager
    manager = KernelManager(transport="ipc", ip={socket!r})
    manager.start_kernel()
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(60)
    try:
        for cell in {cells!r}:
            assert client.execute_interactive(cell, timeout=60)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
"""
LOOK = "print(ds.get_device().id, cupy.empty(1).device.id)"
CELLS = [
    "import support; machine = support.simulate(4); import asyncio, cupy, devicestack as ds",
    "ds.set_default_device(2)",
    LOOK,
    f"await asyncio.sleep(0); {LOOK}",
    f"with ds.device(1, stream='new') as dev: await dev.wait(); {LOOK}",
    LOOK,
    "await asyncio.sleep(0); ds.set_default_device(3)",
    LOOK,
    "print(3, await asyncio.to_thread(lambda: cupy.empty(1).device.id))",
    "ds.gpu(1).use()",
    "assert ds.get_device().id == cupy.empty(1).device.id",
    "print(machine.contexts)",
]


def test_default_device_holds_in_later_cells(tmp_path):
    need_simulator()
    installed("ipykernel")
    script = SCRIPT.format(socket=str(tmp_path / "kernel"), cells=CELLS)
    printed = python(script, IPYTHONDIR=tmp_path, JUPYTER_RUNTIME_DIR=tmp_path).splitlines()
    assert printed == ["2 2", "2 2", "1 1", "2 2", "3 3", "3 3", "{1, 2, 3}"]
