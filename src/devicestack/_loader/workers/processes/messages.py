"""Messages between a loader and one worker process, over a pair of sockets."""

from __future__ import annotations

import array
import socket
import struct
from typing import NamedTuple

_HEADER = struct.Struct("qq")  # the payload's length, and the message's number


class Message(NamedTuple):
    payload: bytearray
    number: int  # a block's, on the way to the child. On the way back, the bytes used of it
    descriptor: int | None  # the block's, which the receiver must close


def send(
    channel: socket.socket, payload: bytes, number: int, descriptor: int | None = None
) -> None:
    header = _HEADER.pack(len(payload), number)
    passed = [] if descriptor is None else [array.array("i", [descriptor])]
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in passed]
    sent = channel.sendmsg([header, payload], rights) - len(header)
    if sent < len(payload):  # a signal has cut the call short
        channel.sendall(memoryview(payload)[sent:])


def receive(channel: socket.socket) -> Message | None:
    """Wait for the next message. Return None once either side has ended the channel."""
    try:
        header, descriptors, _, _ = socket.recv_fds(channel, _HEADER.size, 1)
        if not header:
            return None
        length, number = _HEADER.unpack(header)
        rest = memoryview(payload := bytearray(length))
        while rest:
            if not (count := channel.recv_into(rest, 0, socket.MSG_WAITALL)):
                return None
            rest = rest[count:]
    except ConnectionError:
        return None
    return Message(payload, number, descriptors[0] if descriptors else None)


def end(channel: socket.socket) -> None:
    """Wake both sides. Closing would not, because forked processes hold copies of the socket."""
    try:
        channel.shutdown(socket.SHUT_RDWR)
    except OSError:  # it has ended already
        pass
