"""The manual lists every object of another library that is patched, and no test leaves one."""

import fnmatch
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import devicestack as ds
from support import ROOT, environment, installed, need_simulator

THREADS = ["anyio._backends._asyncio", "trio", "uvloop", "gevent"]


def listed():
    section = (ROOT / "docs" / "threads.md").read_text().split("## What is patched")[1]
    first_cells = re.findall(r"^\| ([^|]+) \|", section, re.M)
    return [name for cell in first_cells for name in re.findall("`([^`]+)`", cell)]


@pytest.mark.parametrize(
    ("libraries", "one_of_them"),
    [
        (THREADS, "uvloop.Loop.create_task"),
        (["cupy"], "cupy.random._generator._random_states"),
        (["asgiref.sync", "torch", "jax"], "torch.cuda.device_count"),
    ],
    ids=["threads", "cupy", "heavy"],
)
def test_table_misses_no_patch(libraries, one_of_them):
    for name in libraries:
        need_simulator() if name == "cupy" else installed(name)
    command = [sys.executable, Path(__file__).with_name("patching_program.py"), *libraries]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    changed = set(done.stdout.replace("__main__.Sampler", "YourClass").split())
    assert changed >= {"threading.Thread.start", "loop.close", "YourClass.set_epoch", one_of_them}
    patterns = listed()
    assert changed - {name for each in patterns for name in fnmatch.filter(changed, each)} == set()


@pytest.mark.parametrize("turn", [1, 2])
def test_each_test_starts_with_no_patch(gpus, turn):
    start = threading.Thread.start
    assert "devicestack" not in Path(start.__code__.co_filename).parts[-3:]
    with ds.device(0):
        assert threading.Thread.start is not start
