"""Messages between a loader and one worker process, over a pair of sockets."""

from __future__ import annotations

import array
import contextlib
import os
import socket
import struct
from typing import NamedTuple

_HEADER = struct.Struct("q")  # the payload's length
# Without it, a write to a closed socket would kill a program that does not ignore SIGPIPE.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class Message(NamedTuple):
    payload: bytearray
    descriptor: int | None  # of a block that is new to the receiver, which must close it


def send(channel: socket.socket, payload: bytes, descriptor: int | None = None) -> None:
    header = _HEADER.pack(len(payload))
    passed = [] if descriptor is None else [array.array("i", [descriptor])]
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in passed]
    sent = channel.sendmsg([header, payload], rights, _NO_SIGNAL) - len(header)
    if sent < len(payload):  # a signal has cut the call short
        channel.sendall(memoryview(payload)[sent:], _NO_SIGNAL)


def receive(channel: socket.socket) -> Message | None:
    """Wait for the next message. Return None once either side has ended the channel."""
    with contextlib.ExitStack() as unless_complete, contextlib.suppress(ConnectionError):
        header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
        for descriptor in descriptors:
            unless_complete.callback(os.close, descriptor)
            os.set_inheritable(descriptor, False)
        if not header:
            return None
        rest = memoryview(payload := bytearray(*_HEADER.unpack(header)))
        while rest:
            if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
                return None
            rest = rest[count:]
        unless_complete.pop_all()
        return Message(payload, descriptors[0] if descriptors else None)
    return None


def end(channel: socket.socket) -> None:
    """Wake both sides. Closing would not, because forked processes hold copies of the socket."""
    try:
        channel.shutdown(socket.SHUT_RDWR)
    except OSError:  # it has ended already
        pass
