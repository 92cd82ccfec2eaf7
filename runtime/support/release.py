"""Which gemmc this is."""

import functools
import hashlib
import os
import sys

_COMPILER_FOLDERS = ("dialect", "frontend", "lowering", "passes", "runtime")


def version() -> str:
    from importlib import metadata

    try:
        return metadata.version("gemmc")
    except metadata.PackageNotFoundError:
        return "source tree"


def source_digest() -> str:
    """A hash of all the source that a kernel's code and its launch depend on."""
    digest = hashlib.sha256()
    package = os.path.dirname(str(sys.modules["gemmc"].__file__))
    # Not `pathlib`, which would take longer than the hash.
    sources = [
        os.path.join(parent, name)
        for part in _COMPILER_FOLDERS
        for parent, _, names in os.walk(os.path.join(package, part))
        for name in names
        if name.endswith(".py")
    ]
    for path in sorted(sources):
        with open(path, "rb", buffering=0) as source:
            digest.update(f"\0{path.removeprefix(package)}\0".encode())
            digest.update(source.read())
    return digest.hexdigest()


@functools.cache
def release() -> str:
    """The version, and a hash that tells the checkouts between two versions apart."""
    return f"{version()}+{source_digest()[:12]}"
