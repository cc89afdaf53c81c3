"""Storage for each operating-system thread, which is what owns CUDA's current device."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING or "gevent.monkey" not in sys.modules:
    from _thread import _local as ThreadLocal
else:  # gevent may have replaced it with storage for each greenlet
    ThreadLocal = sys.modules["gevent.monkey"].get_original("_thread", "_local")

__all__ = ["ThreadLocal"]
