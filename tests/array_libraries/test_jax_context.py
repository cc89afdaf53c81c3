"""XLA may leave its own CUDA context current. A thread must stay on its GPU all the same."""

from support import installed, python


def test_copy_between_gpus_leaves_the_thread_on_its_gpu():
    installed("jaxlib")
    script = """
        import jax, devicestack as ds
        from devicestack import _backends

        def leaving_a_context(*args, put=jax.device_put, **options):
            ds.gpu(3).create_context().use()
            return put(*args, **options)

        with ds.testing.virtual_gpus(4, libraries=["jax"]), ds.device(1):
            array, empty = ds.to_gpu(jax.numpy.ones(2), 2), _backends.active.memory().module.empty
            jax.device_put = leaving_a_context
            for move in (lambda: ds.to_gpu(array, 3), lambda: ds.gather([array, array], 3)):
                print(ds.get_device_from_array(move()).id, empty(1).device.id)
    """
    assert python(script, JAX_PLATFORMS="cpu").split() == ["3", "1"] * 2
