"""Arrays that follow the device."""
