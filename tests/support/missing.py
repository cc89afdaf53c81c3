"""Tell a test that needs what this run lacks from a test that fails."""

import os
import re

import devicestack as ds

from .gpus import rehearsed_gpus

# NVIDIA's libraries are compiled ahead, so they find no driver under simulated GPUs.
_NOT_SIMULATED = {
    "cuBLAS": "CUBLAS_STATUS_NOT_INITIALIZED",
    "cuFFT": "CUFFT_INTERNAL_ERROR",
    "cuRAND": "CURAND_STATUS_INITIALIZATION_FAILED",
    "cuSOLVER": "CUSOLVER_STATUS_NOT_INITIALIZED",
    "cuSPARSE": "CUSPARSE_STATUS_NOT_INITIALIZED",
    "Thrust": "(radix_sort: failed on 1st step|parallel_for failed): cudaErrorInvalidDevice",
}


def reason_to_skip(error):
    """What the test needs, if `error` only shows that this run lacks it. Otherwise None."""
    if os.environ.get("TESTS_WITHOUT_CUPY") and isinstance(error, ds.DeviceUnavailableError):
        if found := re.match("(.* needs CuPy), which is not installed", str(error)):
            return found[1]
    for library, sign in _NOT_SIMULATED.items() if rehearsed_gpus() else ():
        if re.search(sign, repr(error) + str(error)):
            return f"needs {library}, which is not simulated"
    return None
