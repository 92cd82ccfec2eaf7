"""The disk cache. It only ever saves time: an entry that cannot be read or written is a miss.

An entry is a checksum of its key and contents, then the contents. It appears by an atomic rename,
so processes need no lock; two that miss at once both compile, and write the same bytes.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import sys
from contextlib import suppress
from pathlib import Path

from gemmc.runtime import files, kernel_file
from gemmc.runtime.errors import Error

_COMPILER_FOLDERS = ("dialect", "frontend", "lowering", "passes", "runtime")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def entry_name(kind: str, *parts: object) -> str:
    """Hashes the compiler and what each part prints as."""
    return f"{hashlib.sha256(repr((_compiler_identity(), parts)).encode()).hexdigest()}.{kind}"


def read(name: str) -> bytes | None:
    try:
        data = files.read_at_most(_folder() / name, kernel_file.MAX_BYTES)
    except Error:
        return None
    checksum, contents = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
    return contents if checksum == _checksum(name, contents) else None


def write(name: str, contents: bytes) -> None:
    with suppress(OSError, Error):
        folder = _folder()
        # Entries are code that runs, so a folder that we create is the user's alone.
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_atomically(folder / name, _checksum(name, contents) + contents)


def _checksum(name: str, contents: bytes) -> bytes:
    return hashlib.sha256(name.encode() + contents).digest()


def _folder() -> Path:
    if chosen := os.environ.get("GEMMC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)
    if not os.path.isabs(base):
        raise Error("the user has no cache folder")
    return Path(base, "gemmc")


@functools.cache
def _compiler_identity() -> str:
    digest = hashlib.sha256(repr(_mlir_identity()).encode())
    package = Path(str(sys.modules["gemmc"].__file__)).parent
    for folder in _COMPILER_FOLDERS:
        for path in sorted((package / folder).rglob("*.py")):
            digest.update(f"\0{path.relative_to(package)}\0".encode())
            digest.update(path.read_bytes())
    return digest.hexdigest()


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
