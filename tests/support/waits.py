"""Take one of the library's waits away, to show that the stream tests notice on this machine."""

import pkgutil

_CUDA = "devicestack._backends.cuda."
_NEW_STREAM = "devicestack._core.streams.NewStream."
_SCOPES = "core/test_streams.py"
_SAME = "backends/cuda/test_same_results.py::test_"
_STAGING = "loader/test_staging.py"
# What to replace, by what result, and the tests that must then fail.
WAITS = {
    "the consumer's wait for a copy": (_CUDA + "memory.CudaMemory.wait", None, _STAGING),
    "a copy's wait for its block": (_CUDA + "memory._follow_allocation", None, _STAGING),
    "the wait for PyTorch's stream": (
        _CUDA + "streams.CudaStreams.order",
        None,
        _STAGING + "::test_converted_batch_outlasts_the_default_streams_reads",
    ),
    "the wait of PyTorch's stream for a copy": (
        "devicestack._transport.tensor_copies._wait_for_copy",
        None,
        "torch_loader/test_gpu.py::test_batch_waits_for_a_stalled_copy",
    ),
    "the record of a batch's stream": (
        "devicestack._transport.tensor_copies._keep_for",
        None,
        "torch_loader/test_gpu.py::test_consumer_that_reads_late_on_its_own_stream",
    ),
    "the wait for a job's results": (
        _CUDA + "memory.CudaMemory.finish",
        None,
        _SCOPES + "::test_result_of_a_pool_with_devices_is_safe_on_any_stream",
    ),
    "the submitter's streams": (_CUDA + "streams.CudaStreams.in_use", {}, _SCOPES),
    "the order of a new stream": (_CUDA + "events.wait", None, _SCOPES),
    "the wait for a job that outlives its scope": (
        _NEW_STREAM + "_join_late",
        None,
        _SAME + "running_job_is_joined_when_it_ends_and_keeps_its_stream_till_then",
    ),
    "the wait at a yield": (
        _NEW_STREAM + "pause",
        None,
        _SAME + "inner_stream_of_a_decorated_generator",
    ),
    "a given stream's wait at a free": (
        _CUDA + "reuse._OrderBaseAtFree.free_preprocess",
        None,
        _SAME + "array_of_a_given_stream_that_is_freed_in_a_new_one",
    ),
    "the holding of a freed block": (
        _CUDA + "reuse.Guard.hold",
        None,
        _SAME + "array_that_passes_between_new_streams",
    ),
    "the keeping apart of CuPy's own state": (
        _CUDA + "fft_and_random.install",
        None,
        "backends/cuda/test_real_cupy.py::test_random_numbers_are_those_of_one_stream",
    ),
    "a lease's wait for its work": (
        "devicestack._core.queued_work.QueuedWork.block",
        None,
        "leases/test_pool.py::test_results_are_safe_on_any_stream_after_the_block",
    ),
}


def remove(name):
    path, result, _ = WAITS[name]
    owner, _, attribute = path.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    getattr(owner, attribute)  # it must still exist
    setattr(owner, attribute, lambda *args, **kwargs: result)
