"""Reading and writing whole files, with a clear error and never a half-written file."""

from __future__ import annotations

import contextlib
import os
import stat
from functools import partial

from gemmc.runtime.errors import Error

_CHUNK_BYTES = 2**20
_ACCESS_LIST = "system.posix_acl_access"


def read_at_most(path: str | os.PathLike[str], limit: int) -> bytes:
    name = _name(path)
    data = bytearray()
    try:
        with open(name, "rb") as file:
            # A pipe has no size to ask for, so the bytes are counted as they come, too.
            size = os.fstat(file.fileno()).st_size
            while size <= limit and (chunk := file.read(_CHUNK_BYTES)):
                data += chunk
                size = len(data)
    except OSError as error:
        raise Error(f"{name}: cannot read it: {error.strerror}") from None
    if size > limit:
        raise Error(f"{name}: the file is larger than the limit of {limit // 2**20} MiB")
    return bytes(data)


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """A reader sees the old file or the new one, whatever happens to this process.

    As with a write in place, a symbolic link is followed, and the file keeps its mode and owner.
    """
    name = _name(path)
    try:
        if os.path.exists(name) and not os.path.isfile(name):
            # A device or a pipe must not be replaced by a file.
            with open(name, "wb") as file:
                file.write(data)
        else:
            _replace(os.path.realpath(name), data)
    except OSError as error:
        raise Error(f"{name}: cannot write it: {error.strerror}") from None


def _replace(destination: str, data: bytes) -> None:
    temporary = os.path.join(os.path.dirname(destination), f".{os.urandom(8).hex()}.tmp")
    try:
        old = os.stat(destination)
    except FileNotFoundError:
        old = None
    # Until it has the old file's mode, nobody else may open the new one.
    opener = partial(os.open, mode=0o600 if old else 0o666)
    try:
        with open(temporary, "xb", opener=opener) as file:
            file.write(data)
            file.flush()
            if old:
                _copy_access(destination, old, file.fileno())
        os.replace(temporary, destination)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _copy_access(path: str, old: os.stat_result, new: int) -> None:
    """As far as this user and this file system may."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(new, owner, group)
    with contextlib.suppress(OSError, AttributeError):  # Only Linux has these calls.
        os.setxattr(new, _ACCESS_LIST, os.getxattr(path, _ACCESS_LIST))
    with contextlib.suppress(OSError):
        os.fchmod(new, stat.S_IMODE(old.st_mode))


def _name(path: object) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise Error(f"expected a file's path, found {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise Error(f"{name!r} is not a file's path")
    return name
