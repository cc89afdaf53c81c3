"""`map_devices` keeps its threads. `test_split_gather.py` has what it returns."""

import threading

import devicestack as ds
from support import WAIT, need, python


def test_each_device_keeps_its_thread(gpus):
    devices = sorted({gpus[n] for n in range(4)})
    calls = [ds.map_devices(threading.current_thread, devices) for _ in range(3)]
    assert calls[0] == calls[1] == calls[2] and len(set(calls[0])) == len(devices)


def test_kept_thread_has_nothing_of_an_earlier_call(gpus):
    def look():
        return ds.device_stack(), gpus.both(), gpus.streams()

    with ds.device(gpus[2], stream=gpus.new):
        ds.map_devices(ds.gpu(gpus[3]).use, ["cpu"])
    assert ds.map_devices(look, ["cpu"]) == [((ds.cpu(),), (-1, 0), (0, 0, 0, 0))]


def test_calls_nest_and_overlap(virtual):
    together = threading.Barrier(8, timeout=WAIT)

    def inner():
        together.wait()
        return virtual.landed()

    def outer():
        return ds.map_devices(lambda: ds.map_devices(inner, [1, 2]), [1, 2])

    with ds.ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(outer) for _ in range(2)]
    assert [each.result() for each in futures] == [[[1, 2], [1, 2]]] * 2


def test_ctrl_c_ends_the_call_and_a_stuck_thread_delays_neither_the_next_nor_exit():
    script = """
        import os, signal, threading, devicestack as ds
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        def stuck():
            os.kill(os.getpid(), signal.SIGINT)
            threading.Event().wait()
        with ds.testing.virtual_gpus(2):
            try:
                ds.map_devices(stuck, [1])
            except KeyboardInterrupt:
                print(*ds.map_devices(lambda: ds.get_device().id, [0, 1]))
    """
    assert python(script, timeout=WAIT) == "0 1"


def test_forked_child_starts_threads_of_its_own():
    script = """
        import os, devicestack as ds
        ds.map_devices(int, ["cpu"])
        if child := os.fork():
            print(os.waitpid(child, 0)[1], *ds.map_devices(int, ["cpu"]))
        else:
            os._exit(ds.map_devices(int, ["cpu"])[0])
    """
    assert python(script, timeout=WAIT) == "0 0"


def test_stream_that_a_call_used_is_not_the_next_ones(cupy_gpus):
    ds.map_devices(lambda: cupy_gpus.module.cuda.Stream(non_blocking=True).use(), [cupy_gpus[1]])
    assert ds.map_devices(cupy_gpus.streams, [cupy_gpus[1]]) == [(0, 0, 0, 0)]


def test_calls_run_under_the_callers_pytorch_modes():
    torch = need("torch")
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)

    def forward():
        y = layer(x)
        return y.dtype, y.requires_grad, y.is_inference(), y.tolist(), torch.ones(1).device.type

    def meddle():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.set_default_device("meta")

    def agree():
        assert ds.map_devices(forward, ["cpu"]) == [forward()]

    for _ in range(2):
        with torch.no_grad(), torch.autocast("cpu", torch.float16):
            agree()
        with torch.autocast("cpu"):
            agree()
        with torch.inference_mode():
            agree()
            ds.map_devices(torch.ones(1).add_, ["cpu"], [1])
        ds.map_devices(meddle, ["cpu"])
        agree()
        with torch.no_grad():
            layer.weight += 1  # a cached cast of it is now out of date
