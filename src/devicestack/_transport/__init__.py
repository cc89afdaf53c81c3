"""A batch's way from a worker process to a GPU. Both loaders use it.

- `shared_memory` makes and maps the files that hold batches. Each such file is a *block*.
- `writer` fills blocks, in a worker process.
- `reader` lends their memory to batches, in the main process, and pins it for a GPU.
- `pickling` pickles a batch, and leaves its large buffers in a block.
- `tensors` is what PyTorch adds to that pickling.
- `tensor_copies` copies tensors to a GPU on a side stream.
"""
