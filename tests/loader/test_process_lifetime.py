"""Errors in worker processes, and what is left when an epoch or its program ends."""

import asyncio
import ctypes
import json
import os
import signal
import subprocess
import sys
import textwrap
import threading
import traceback
from pathlib import Path

import pytest

import devicestack as ds
from devicestack import DeviceLoader
from devicestack._loader.workers.processes import child
from support import WAIT, environment, eventually, python
from support.loading import Numbers, on_gpu, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and reads /proc")


def forked(source, **options):
    return DeviceLoader(source, **{"processes": "fork", "timeout": WAIT, **options})


def at_sample(number, act):
    def transform(item):
        return act() if item == number else item

    return transform


@pytest.fixture
def nothing_is_left():
    def count():
        return resources(), sum(t.name.startswith("devicestack") for t in threading.enumerate())

    list(forked([0]))  # the first epoch imports what it needs
    before = count()
    yield
    eventually(
        lambda: all(now <= old for now, old in zip(*map(flat, (count(), before)), strict=True))
    )


def flat(counts):
    return [*counts[0], counts[1]]


class NeedsTwo(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Prefixing(Exception):
    def __init__(self, text):
        super().__init__(f"bad {text}")


def holding_a_lock():
    (error := OSError("locked")).lock = threading.Lock()
    return error


@pytest.mark.parametrize(
    "make",
    [
        lambda: KeyError("bad"),
        lambda: FileNotFoundError(2, "No such file", "a.jpg"),
        lambda: json.JSONDecodeError("bad", "{", 1),
        lambda: SystemExit(3),
        lambda: NeedsTwo("a", 1),
        lambda: Prefixing("row"),
        holding_a_lock,
    ],
)
def test_error_arrives_in_its_place_as_itself(make):
    def fail():
        raise make()

    seen = []
    with pytest.raises(type(make()), match="loading sample 3 of epoch 0") as caught:
        seen.extend(forked(range(9), transform=at_sample(3, fail)))
    assert (seen, str(caught.value)) == ([0, 1, 2], str(make()))
    assert getattr(caught.value, "line", 1) == 1
    assert "raise make()" in "".join(traceback.format_exception(caught.value))


def test_error_of_a_local_class_arrives_as_its_builtin_base():
    class Local(LookupError):
        pass

    def fail(_):
        raise Local("missing")

    with pytest.raises(LookupError, match="Local: missing"):
        list(forked([0], transform=fail))


@pytest.mark.parametrize(
    ("act", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "killed by SIGKILL .* memory runs out"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "killed by SIGTERM .* workers=0"),
        (lambda: os._exit(7), "exited with status 7 .*__main__"),
    ],
)
def test_worker_that_dies_is_named_in_its_place(nothing_is_left, act, text):
    seen, loader = [], forked(range(20), batch_size=2, transform=at_sample(7, act))
    with pytest.raises(RuntimeError, match=text) as caught:
        seen.extend(batch[0] for batch in loader)
    assert (seen, "samples 6, 7 of epoch 0" in str(caught.value)) == ([0, 2, 4], True)


def test_worker_that_enters_a_gpu_scope_gets_the_fix(gpus):
    gpus.landed()
    with pytest.raises(ds.DeviceUnavailableError, match=r"worker process.*Return host arrays"):
        list(forked([0], transform=on_gpu, on_error="skip"))


def test_what_cannot_cross_between_processes_is_named():
    with pytest.raises(TypeError, match=r"(?s)batch .* cannot be pickled.*lock.*sample 0"):
        list(forked([0], transform=lambda _: threading.Lock()))
    with pytest.raises(TypeError, match=r"(?s)item .* cannot be pickled.*lock.*sample 1"):
        list(forked(iter([0, threading.Lock()])))


def test_script_with_no_main_guard_is_told_so(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import devicestack as ds\nlist(ds.DeviceLoader([0], processes='spawn', workers=1))"
    )
    done = subprocess.run([sys.executable, script], env=environment(), capture_output=True)
    assert b"must start its work under `if __name__" in done.stderr.splitlines()[-1]


def test_timeout_ends_a_worker_that_is_stuck_holding_the_gil(nothing_is_left, monkeypatch):
    monkeypatch.setattr(child, "GRACE", 0.05)
    stuck = at_sample(0, lambda: ctypes.PyDLL(None).sleep(10 * WAIT))
    with pytest.raises(TimeoutError, match="batch 0"):
        list(forked(range(4), transform=stuck, timeout=0.1))


@pytest.mark.parametrize("device", [-1, 1])
@pytest.mark.parametrize("ending", ["break", "error", "close", "dropped"])
def test_nothing_is_left_at_once(simulated, ending, device):
    list(forked([0]))
    before, loader = resources(), forked(Numbers(40), device=device)
    if ending == "break":
        for _ in loader:
            break
    elif ending == "error":
        with pytest.raises(ZeroDivisionError):
            sum(1 // (5 - n) for n, _ in enumerate(loader))
    else:
        assert sum(1 for _ in loader) == 40
        loader = loader.close() if ending == "close" else None
    _ = None
    assert resources() == before


def test_nothing_is_left_after_a_break_in_a_task(nothing_is_left):
    async def first():
        async for batch in forked(Numbers(40)):
            return batch[0]

    assert asyncio.run(first()) == 0


def test_each_process_opens_its_own_and_closes_it_when_it_ends(tmp_path):
    class Log:
        def close(self):
            (tmp_path / str(os.getpid())).touch()

    log = ds.per_worker(Log)
    assert log.close is not None  # the parent's own is not the workers' to close
    workers = set(forked(range(4), transform=lambda _: log.close and os.getpid()))
    assert {int(path.name) for path in tmp_path.iterdir()} == workers
    assert len(workers) == 2


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("method", "ending"),
    [("fork", "kill"), ("forkserver", "kill"), ("fork", "Ctrl-C"), ("fork", "exit")],
)
def test_workers_end_with_their_program(method, ending):
    script = f"""
        import multiprocessing, signal, sys, time, devicestack as ds
        signal.signal(signal.SIGINT, signal.default_int_handler)
        waits = [0, 0, {WAIT * 10 if ending == "kill" else 0}] + [0] * 9
        next(running := iter(ds.DeviceLoader(waits, transform=time.sleep, processes={method!r})))
        next(running)
        try:
            print(*(each.pid for each in multiprocessing.active_children()), flush=True)
            sys.stdin.read()
        except KeyboardInterrupt:
            pass
    """
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", textwrap.dedent(script)]
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as program:
        workers = list(map(int, program.stdout.readline().split()))
        if ending == "kill":
            program.kill()
        elif ending == "Ctrl-C":
            os.killpg(program.pid, signal.SIGINT)  # as a terminal does
        assert (len(workers), program.communicate(timeout=WAIT)[1]) == (2, b"")
    eventually(lambda: not any(map(is_running, workers)))


def test_ctrl_c_while_an_epoch_ends_leaves_no_thread_and_no_child():
    script = """
        import multiprocessing, sys, threading, devicestack as ds
        def interrupt(frame, event, _):
            if event == "call" and frame.f_code.co_qualname == "WorkerPool.stop":
                raise KeyboardInterrupt
        sys.setprofile(interrupt)
        try:
            list(ds.DeviceLoader(range(2), processes="fork"))
        except KeyboardInterrupt:
            for thread in threading.enumerate()[1:]:
                thread.join(5)
            print(threading.active_count(), multiprocessing.active_children())
    """
    assert python(script) == "1 []"


def test_ctrl_c_during_a_fork_is_raised_and_leaves_no_child():
    script = """
        import os, signal, pytest, devicestack as ds
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            list(ds.DeviceLoader(range(9), processes="fork"))
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
        print("none")
    """
    assert python(script) == "none"
