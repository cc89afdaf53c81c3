"""Do jobs in worker processes. `parent` and `child` are the two sides.

A job goes down a socket with a *block* of shared memory. The child collates its large arrays into
that block, and sends the rest of the batch back as a pickle.
"""
