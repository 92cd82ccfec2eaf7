"""The disk cache. It only ever saves time: an entry that cannot be read or written is a miss.

An entry is a checksum of its key and contents, then the contents. It appears by an atomic rename,
so processes need no lock; two that miss at once both compile, and write the same bytes.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
from contextlib import suppress
from pathlib import Path

from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file
from gemmc.runtime.support import files
from gemmc.runtime.support.environment import cache_folder, make_cache_folder, whole_number
from gemmc.runtime.support.release import source_digest

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}\.(kernel|plan|workload)")
_DEFAULT_MIB = 1024


def entry_name(kind: str, *parts: object) -> str:
    """Hashes the compiler and what each part prints as."""
    return f"{hashlib.sha256(repr((_compiler_identity(), parts)).encode()).hexdigest()}.{kind}"


def read(name: str) -> bytes | None:
    try:
        path = cache_folder() / name
        data = files.read_at_most(path, kernel_file.MAX_BYTES)
    except Error:
        return None
    with suppress(OSError):
        os.utime(path)
    checksum, contents = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(name, contents) else None


def write(name: str, contents: bytes) -> None:
    limit = _limit_bytes()
    with suppress(OSError, Error):
        files.write_atomically(make_cache_folder() / name, _checksum(name, contents) + contents)
        _evict(limit)


def _limit_bytes() -> int:
    return whole_number("GEMMC_CACHE_MIB", _DEFAULT_MIB) * 2**20


def _evict(limit: int) -> None:
    """Drops the entries that were used longest ago. Other files in the folder are not ours."""
    entries = []
    for entry in os.scandir(cache_folder()):
        with suppress(OSError):  # Another process is evicting too.
            if _ENTRY_NAME.fullmatch(entry.name):
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    excess = sum(size for _, size, _ in entries) - limit
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with suppress(OSError):
            os.unlink(path)
        excess -= size


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


@functools.cache
def _compiler_identity() -> str:
    return repr((_mlir_identity(), source_digest()))


def _mlir_identity() -> list[object]:
    """The MLIR and LLVM wheels' versions, and the libraries' sizes for other builds."""
    spec = importlib.util.find_spec("mlir")
    identity: list[object] = []
    for package in map(Path, (spec and spec.submodule_search_locations) or ()):
        for wheels in ("*mlir*.dist-info", "*llvm_tools*.dist-info"):
            identity += sorted(path.name for path in package.parent.glob(wheels))
        libraries = sorted(package.glob("_mlir_libs/libMLIR*"))
        identity += [(path.name, path.stat().st_size) for path in libraries]
    return identity
