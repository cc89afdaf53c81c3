"""`map_devices` keeps its threads. `tests/arrays` has what it returns."""

import threading

import devicestack as ds
from support import WAIT, python


def test_each_device_keeps_its_thread(gpus):
    devices = sorted({gpus[n] for n in range(4)})
    calls = [ds.map_devices(threading.current_thread, devices) for _ in range(3)]
    assert calls[0] == calls[1] == calls[2] and len(set(calls[0])) == len(devices)


def test_kept_thread_has_nothing_of_an_earlier_call(gpus):
    def look():
        return ds.device_stack(), gpus.both(), gpus.streams()

    with ds.device(gpus[2], stream="new"):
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
