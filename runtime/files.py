"""Reading and writing whole files, with a clear error and never a half-written file."""

from __future__ import annotations

import contextlib
import os

from gemmc.runtime.errors import Error

_CHUNK_BYTES = 2**20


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
    """A reader sees the old file or the new one, whatever happens to this process."""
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
        with open(temporary, "xb") as file:
            file.write(data)
        os.replace(temporary, destination)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


def _name(path: object) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise Error(f"expected a file's path, found {type(path).__name__}")
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise Error(f"{name!r} is not a file's path")
    return name
