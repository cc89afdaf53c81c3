"""Do jobs in worker processes. `parent` and `child` are the two sides.

A job goes down a socket. The child collates the batch's large arrays into a block of shared memory
(see `_transport`), and sends the rest of the batch back as a pickle.
"""
