import os
import subprocess
from pathlib import Path

import pytest

import support


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    support.need_simulator()
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", source, "-o", folder / "libnvidia-ml.so.1"], check=True
    )
    return folder


@pytest.fixture
def with_nvml(nvml_folder):
    """Like `support.python`, where NVML lists `listed` GPUs and CUDA has `gpus`."""

    def run(script, listed=8, gpus=8, **variables):
        path = os.pathsep.join(filter(None, [str(nvml_folder), os.environ.get("LD_LIBRARY_PATH")]))
        variables = {"LD_LIBRARY_PATH": path, "CUDA_VISIBLE_DEVICES": None, **variables}
        simulate = None if gpus is None else f"{gpus}, hide_nvml=False"
        return support.python(script, gpus=simulate, NVML_GPUS=listed, **variables)

    return run
