"""Devices, scopes and resolution, over the decorators and loop hooks, over the stack."""
