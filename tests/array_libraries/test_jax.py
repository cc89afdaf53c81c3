"""Everything that starts JAX, in processes of its own."""

import re
import subprocess
import sys

from support import ROOT, environment, installed, python


def test_the_suite_on_jax():
    installed("jaxlib")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "jax"]
    variables = environment(TESTS_JAX=1, JAX_PLATFORMS="cpu", PYTEST_XDIST_WORKER=None)
    done = subprocess.run(
        [*command, "tests/array_libraries"], cwd=ROOT, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 20


def test_jax_that_has_started_with_too_few_devices():
    installed("jaxlib")
    script = """
        import jax, pytest, devicestack as ds
        jax.numpy.ones(1)
        with pytest.raises(ds.DeviceUnavailableError, match="JAX_NUM_CPU_DEVICES=9"):
            with ds.testing.virtual_gpus(2, libraries=["jax"]):
                pass
        print(repr(ds.gpu(0)))
    """
    assert python(script, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=None) == "<Device cuda:0>"
