"""Devices, scopes and resolution, over the decorators and loop hooks, over the stack."""

import os

if os.environ.get("DEVICESTACK_PLAIN", "").strip().lower() in ("", "0", "false", "no", "off"):
    from . import fast  # noqa: F401 (importing it puts the short cuts in place)
