"""Whatever is made at its first use is made once, even if several threads need it together."""

import pytest

from support import python

# Each thread stops inside every call of `slow`, until the others have come there or are blocked.
TOGETHER = """
    import contextlib, sys, threading, cupy, devicestack as ds, support
    def together(work, slow, count=4):
        start, inside = threading.Barrier(count), threading.Barrier(count)
        def pause(frame, event, arg):
            if event == "call" and frame.f_code.co_qualname in slow:
                with contextlib.suppress(threading.BrokenBarrierError):
                    inside.wait(0.2)
        def run(n):
            start.wait()
            sys.setprofile(pause)
            results[n] = work(n)
        results = [None] * count
        threads = [threading.Thread(target=run, args=(n,)) for n in range(count)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        return results
"""


def test_first_new_streams_are_in_order_with_later_ones():
    script = """
    import devicestack._backends.cuda.streams
    def write(n):
        with ds.device(0, stream="new"):
            array = cupy.empty(64, "u1")
            array.data.memset_async(n + 1, 64)
        return array
    arrays = together(write, ["CudaStreams.__init__"])
    with ds.device(0, stream="new"):
        print([support.values(array) for array in arrays])
    """
    assert python(TOGETHER + script, gpus=4) == "[{1}, {2}, {3}, {4}]"


def test_libraries_are_patched_once():
    script = """
    from devicestack._backends.cuda import fft_and_random
    start, calls = threading.Thread.start, []
    def _patch(patch=fft_and_random._patch):
        patch(), calls.append(None)
    fft_and_random._patch = _patch
    def enter(n):
        with ds.device(n, stream="new"):
            return threading.Thread.start.__wrapped__ is start, len(calls)
    print(set(together(enter, ["_patch", "ImportWatcher.start"])))
    """
    assert python(TOGETHER + script, gpus=4) == "{(True, 1)}"


@pytest.mark.parametrize(
    ("work", "slow"),
    [
        ("channel.side_stream(0)", "Machine.streamCreateWithFlags"),
        ("_backends.active.streams()", "CudaStreams.__init__"),
        ("_backends.active.memory()", "CudaBackend.load_cupy"),
    ],
)
def test_every_thread_gets_the_same_object(work, slow):
    script = f"""
    from devicestack import _backends
    from devicestack._backends.cuda import channel, streams
    found = together(lambda n: {work}, [{slow!r}])
    print(len(set(map(id, found))), found[0] is not None)
    """
    assert python(TOGETHER + script, gpus=4) == "1 True"
