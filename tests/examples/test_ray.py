"""Real Ray on one machine, with simulated GPUs in its workers.

A local Ray calls outside addresses and listens on every interface, whatever it is told. So it only
ever starts in a network namespace that has nothing but loopback.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import environment, installed, need_simulator

# As process 1 of its own process namespace, the program takes all of Ray with it when it ends.
CONFINED = ["unshare", "-rnpf", "--mount-proc", "--kill-child"]
CHECKS = ["tasks", "actors", "two_gpus", "serialisation", "local_device", "example"]


@pytest.fixture(scope="module")
def printed():
    need_simulator()
    installed("ray")
    try:
        subprocess.run([*CONFINED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Ray needs a network namespace, and `unshare -rn` failed: {error}")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for a socket's path
        command = [*CONFINED, sys.executable, Path(__file__).with_name("ray_program.py"), folder]
        variables = environment(
            RAY_USAGE_STATS_ENABLED=0, CUDA_VISIBLE_DEVICES=None, RAY_ADDRESS=None
        )
        done = subprocess.run([*command, *CHECKS], env=variables, capture_output=True, text=True)
    return done.stdout, done.stderr[-6000:]


@pytest.mark.timeout(400)
@pytest.mark.parametrize("check", CHECKS)
def test_ray(printed, check):
    assert f"passed: {check}" in printed[0].splitlines(), "\n".join(printed)
