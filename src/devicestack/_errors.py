"""The errors and the warnings. Each takes its public module's name, so that pickles do too."""


class DeviceError(Exception):
    """The base of every devicestack error."""

    __module__ = "devicestack"


class InvalidDeviceError(DeviceError, ValueError):
    """The value names no device."""

    __module__ = "devicestack"


class DeviceMismatchError(DeviceError, ValueError):
    """Arrays that must share a device do not."""

    __module__ = "devicestack"


class DeviceUnavailableError(DeviceError, RuntimeError):
    """The value names a device that this process cannot use."""

    __module__ = "devicestack"


class ScopeWarning(RuntimeWarning):
    """A scope closed out of order or in another context, or cannot hold across `await`."""

    __module__ = "devicestack"


class LoaderWarning(RuntimeWarning):
    """A loader will not use the workers, the order or the draws that its arguments suggest."""

    __module__ = "devicestack"


def quote(value: object) -> str:
    """`repr(value)`, cut to a length that suits a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def type_name(value: object) -> str:
    kind = type(value)
    module = str(kind.__module__).partition(".")[0]
    return kind.__name__ if module in ("builtins", "__main__") else f"{module}.{kind.__name__}"
