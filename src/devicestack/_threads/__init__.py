"""Take scopes along to other threads."""

from .bound import _bound_to, bind

__all__ = ["_bound_to", "bind"]  # the pickles of release 0.1.0 look for these here
