"""A CUDA runtime that costs nothing, underneath real CuPy, for timing scopes without a GPU.

It keeps one device number for each thread, in C, and answers only the calls that a scope makes.
What is left to time is the Python around those calls, ours and `cupy.cuda.Device`'s alike. A real
runtime adds the same cost to both, so a ratio taken here is an upper bound.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

_SOURCE = r"""
#include <Python.h>
static __thread int current = -1;
static int get(int skip) { return current < 0 ? 0 : current; }
static PyObject *set(int gpu, int skip) { current = gpu; Py_RETURN_NONE; }
static int count(int skip) { return GPUS; }
int cudaGetDevice(int *gpu) { *gpu = get(0); return 0; }
int cudaSetDevice(int gpu) { current = gpu; return 0; }
static PyObject *py_get(PyObject *m, PyObject *a) { return PyLong_FromLong(get(0)); }
static PyObject *py_set(PyObject *m, PyObject *a) { return set((int)PyLong_AsLong(a), 0); }
static PyObject *py_context(PyObject *m, PyObject *a) { return PyLong_FromLong(current + 1); }
static PyObject *replace(PyObject *m, PyObject *table) {
    const char *names[] = {"getDevice", "setDevice", "getDeviceCount"};
    void *functions[] = {get, set, count};
    for (int i = 0; i < 3; i++)
        if (PyCapsule_SetPointer(PyDict_GetItemString(table, names[i]), functions[i])) return NULL;
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {
    {"getDevice", py_get, METH_NOARGS}, {"setDevice", py_set, METH_O},
    {"ctxGetCurrent", py_context, METH_NOARGS}, {"replace", replace, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_nullcuda", NULL, -1, methods};
PyMODINIT_FUNC PyInit__nullcuda(void) { return PyModule_Create(&definition); }
"""


@functools.cache
def load(gpus: int):
    """Libraries that are loaded later, such as PyTorch's, then get and set the device here too."""
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / "_nullcuda.so"
        command = ["cc", "-shared", "-fPIC", "-O2", "-I", sysconfig.get_path("include"), "-xc", "-"]
        command += [f"-DGPUS={gpus}", "-o", built]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        ctypes.CDLL(built, ctypes.RTLD_GLOBAL)
        spec = importlib.util.spec_from_file_location("_nullcuda", built)
        return importlib.util.module_from_spec(spec)


def install(gpus: int) -> None:
    """Call it once, before `import cupy`. It needs a C compiler and Python's headers."""
    if "cupy" in sys.modules:
        raise RuntimeError("nullcuda.install() must run before cupy is imported")
    from cupy_backends.cuda.api import driver, runtime

    null = load(gpus)
    null.replace(runtime.__pyx_capi__)  # CuPy's compiled modules call through this table
    runtime.getDevice, runtime.setDevice = null.getDevice, null.setDevice
    runtime.getDeviceCount = lambda: gpus
    driver.ctxGetCurrent = null.ctxGetCurrent
