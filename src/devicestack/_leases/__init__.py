"""`DevicePool`, which shares devices between requests."""
