"""`DeviceLoader`. To follow one batch, read `loader`, `passes`, `batch` and `staging`."""
