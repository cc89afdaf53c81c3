"""This tree against an earlier release, whose `src` folder BENCHMARK_RELEASE names.

Targets: a scope, a task's step and the import no slower than the last release; `DeviceLoader` on
trivial items as fast as 0.3.0; a fork with no loader running as quick as without us.
"""

import asyncio
import os
import subprocess
import sys

import devicestack as ds
import support

from .harness import call, free_runtime, race, report, size, statement, with_release
from .loader import BATCH, Trivial
from .loops import steps


def seconds_of(script, folder):
    """A contestant that runs a script, which prints its own time, in a new process."""
    variables = support.environment(PYTHONPATH=folder, PYTHONDONTWRITEBYTECODE=None)
    command = [sys.executable, "-c", f"import os, time\n{script}\nprint(time.perf_counter() - t)"]
    return lambda: float(subprocess.check_output(command, env=variables))


def compare(title, contestant, unit="ns"):
    report(title, race({name: contestant(each) for name, each in packages.items()}, 41), unit)


def scope(code):
    return lambda package: statement(code, {"device": package.device}, 5_000)


def task_step(package):
    return steps(asyncio.new_event_loop, lambda number: package.device(1 + number % 2), 100)


def importing(package):
    return seconds_of("t = time.perf_counter(); import devicestack", folder_of(package))


def folder_of(package):
    return os.path.dirname(package.__path__[0])


def epoch(**options):
    items = Trivial(BATCH * size(1000))
    return lambda package: call(
        lambda: sum(1 for _ in package.DeviceLoader(items, batch_size=BATCH, **options))
    )


def forks():
    """Both processes import the same modules. In one, the hooks that we register are dropped."""
    script = """
import concurrent.futures.thread, logging, numpy, random
{}
import devicestack as ds
list(ds.DeviceLoader(range(4), transform=int))
t = time.perf_counter()
for _ in range(40):
    os.waitpid(os.fork() or os._exit(0), 0)
"""
    heads = {"without our hooks": "os.register_at_fork = lambda **_: None", "with them": ""}
    times = {name: seconds_of(script.format(head), folder_of(ds)) for name, head in heads.items()}
    report("40 forks, with no loader running", race(times, 11), "ms")


if __name__ == "__main__":
    free_runtime()
    packages = with_release()
    compare("A GPU scope", scope("with device(1): pass"))
    compare("A CPU scope", scope("with device('cpu'): pass"))
    compare("A task's step in a GPU scope", task_step)
    compare("The import", importing, "ms")
    compare("An epoch of trivial items", epoch(), "ms")
    compare("The same with thread_safe=True", epoch(thread_safe=True), "ms")
    forks()
