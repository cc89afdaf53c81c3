"""`DeviceLoader`. The folders follow one batch.

- `loader` is the public class. `options` checks its arguments, and `plan` holds them.
- `order` decides which samples a batch has.
- `sources` reads them.
- `batch` transforms and collates them.
- `workers` decides where that happens: inline, on threads or in processes.
- `delivery` hands the batches over in order, on their devices.

The way from a worker process to a GPU is in `_transport`, which `devicestack.torch` shares.
"""
