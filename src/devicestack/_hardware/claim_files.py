"""The record of which of this user's processes have claimed which GPU.

Each GPU has a file, divided into *slots*, and a claim is a POSIX lock on one slot. The system drops
such a lock when its process ends, however that happens, and a forked child does not inherit it.
Closing any descriptor of a file drops it too, so each file is opened once, and stays open.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
from pathlib import Path

VARIABLE = "DEVICESTACK_CLAIMS_DIR"
MAX_CLAIMS = 4096  # on one GPU. Without a bound, a lock on the whole file would keep us looking
_SLOT_BYTES = 8  # a slot holds its owner's process id, for people to read

_files: dict[str | Path, int] = {}  # descriptors: each GPU's by its identity, and their folder's
_own: dict[str, int] = {}  # the slots that this process holds. The system does not report those.


def claims(identity: str) -> dict[int, int]:
    """The slots of a GPU that are taken, each with its owner's process id."""
    if (file := _open(identity, create=False)) is None:
        return {}
    taken = {}
    for slot in range(MAX_CLAIMS):
        record = os.pread(file, _SLOT_BYTES, slot * _SLOT_BYTES)
        if _own.get(identity) == slot or not _lock(file, slot, os.F_TEST):
            taken[slot] = int.from_bytes(record, "little")
        elif not record:  # an owner locks its slot before it writes there, and so extends the file
            return taken
    raise OSError("another program has locked the whole file")


def take(identity: str, slot: int) -> bool:
    """Claim a slot of one GPU. Return False if another process holds it."""
    file = _open(identity, create=True)
    assert file is not None
    if not _lock(file, slot, os.F_TLOCK):
        return False
    _own[identity] = slot
    try:
        os.pwrite(file, os.getpid().to_bytes(_SLOT_BYTES, "little"), slot * _SLOT_BYTES)
    except OSError:  # the disk is full
        release(identity)
        raise
    return True


def release(identity: str) -> None:
    _lock(_files[identity], _own.pop(identity), os.F_ULOCK)


def forget() -> None:
    """Close every file. A forked child must, because it would share its parent's position."""
    _own.clear()
    while _files:
        with contextlib.suppress(OSError):  # a daemon may have closed every descriptor
            os.close(_files.popitem()[1])


def _lock(file: int, slot: int, command: int) -> bool:
    """Apply a `lockf` command without waiting. Return False if another process holds the slot."""
    os.lseek(file, slot * _SLOT_BYTES, os.SEEK_SET)
    try:
        os.lockf(file, command, _SLOT_BYTES)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _open(identity: str, create: bool) -> int | None:
    if identity not in _files:
        if (folder := _folder(create)) is None:
            return None
        _files[identity] = os.open(folder / identity, os.O_RDWR | os.O_CREAT, 0o600)
        _protect_from_cleaning(folder)
    return _files[identity]


def _protect_from_cleaning(folder: Path) -> None:
    """systemd's cleaner of /tmp spares a folder that has an `flock`, and all the files in it.

    A claim's own file must get no such lock, because on NFS that would conflict with `lockf`.
    """
    import fcntl

    if folder not in _files:
        _files[folder] = os.open(folder, os.O_RDONLY)
        with contextlib.suppress(OSError):
            fcntl.flock(_files[folder], fcntl.LOCK_SH | fcntl.LOCK_NB)


def _folder(create: bool) -> Path | None:
    """This user's private folder. Another user may have taken its name, so it can have a suffix.

    TMPDIR plays no part, because it differs between one user's jobs.
    """
    parent = Path(os.environ.get(VARIABLE, "").strip() or "/tmp")
    prefix = f"devicestack-claims-{os.geteuid()}-"
    suffixes = itertools.count()
    while not (own := _private_folders(parent, prefix)) and create:
        folder = parent / f"{prefix}{next(suffixes)}"
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700)
            if not _is_private(folder):
                raise PermissionError(f"{parent} cannot hold a folder that is one user's alone")
    return min(own, default=None)


def _private_folders(parent: Path, prefix: str) -> list[Path]:
    return [each for each in parent.iterdir() if each.name.startswith(prefix) and _is_private(each)]


def _is_private(path: Path) -> bool:
    try:
        found = path.lstat()
    except FileNotFoundError:
        return False
    is_shared = found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not is_shared
