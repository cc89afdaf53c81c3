"""Take one of the library's waits away, to show that the stream tests notice on this machine."""

import importlib

_RESULTS = "streams/test_scopes.py::test_result_of_a_pool_with_devices_is_safe_on_any_stream"
_CONVERTED = "loader/test_staging.py::test_converted_batch_outlasts_the_default_streams_reads"
# What to replace in `devicestack._backends.cuda`, by what result, and the tests that must fail.
WAITS = {
    "the consumer's wait for a copy": ("memory.CudaMemory.wait", None, "loader/test_staging.py"),
    "a copy's wait for its block": ("memory._follow_allocation", None, "loader/test_staging.py"),
    "the wait for a job's results": ("memory.CudaMemory.finish", None, _RESULTS),
    "the order of a new stream": ("events.order", None, "streams/test_scopes.py"),
    "the wait for PyTorch's stream": ("streams.CudaStreams.order", None, _CONVERTED),
    "the submitter's streams": ("streams.CudaStreams.in_use", {}, "streams/test_scopes.py"),
}


def remove(name):
    path, result, _ = WAITS[name]
    module, *owners, attribute = path.split(".")
    owner = importlib.import_module(f"devicestack._backends.cuda.{module}")
    for each in owners:
        owner = getattr(owner, each)
    getattr(owner, attribute)  # it must still exist
    setattr(owner, attribute, lambda *args, **kwargs: result)
