"""`DeviceLoader`: order, collation, the worker pipeline and GPU staging, a file for each."""
