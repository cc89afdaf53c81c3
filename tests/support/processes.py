"""Run a script in a fresh interpreter, for what can happen only once in a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from devicestack._hardware.launcher import LAUNCHERS

from .gpus import need_simulator

ROOT = Path(__file__).parents[2]
SETTINGS = (
    "DEVICESTACK_DEVICE",
    "DEVICESTACK_HOOKS",
    "NODE_RANK",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_STEP_NUM_TASKS",
    *(name for launcher in LAUNCHERS for name in launcher[1:] if name),
)
SIMULATE = "import support; machine = support.simulate({})\n"


def environment(**extra):
    """None unsets a variable."""
    paths = os.pathsep.join(str(ROOT / name) for name in ("src", "tests"))
    found = {**os.environ, "PYTHONPATH": paths, **extra}
    return {name: str(value) for name, value in found.items() if value is not None}


def python(script, *, gpus=None, without=(), flags=(), timeout=120, **variables):
    """Returns what it printed. `gpus` simulates that many, and `without` hides modules."""
    head = "".join(f"import sys; sys.modules[{name!r}] = None\n" for name in without)
    if gpus is not None:
        need_simulator()
        head += SIMULATE.format(gpus)
    done = subprocess.run(
        [sys.executable, *flags, "-c", head + textwrap.dedent(script)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()
