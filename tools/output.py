"""Writes a tool's output whole, or not at all."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from gemmc.runtime.errors import Error


def write_output(path: str, data: bytes) -> None:
    """`-` is standard output."""
    try:
        if path == "-":
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif os.path.exists(path) and not os.path.isfile(path):
            Path(path).write_bytes(data)  # A device or a pipe must not be replaced.
        else:
            _replace(Path(os.path.realpath(path)), data)
    except BrokenPipeError:
        raise
    except OSError as error:
        name = "<stdout>" if path == "-" else path
        raise Error(f"{name}: error: cannot write the output: {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    draft = path.parent / f".gemmc-{os.urandom(8).hex()}.tmp"
    try:
        draft.write_bytes(data)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
