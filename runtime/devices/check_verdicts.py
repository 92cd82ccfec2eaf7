"""Remembers how the check of a GPU's native kernels ended, for each model, driver and release."""

from __future__ import annotations

import fcntl
import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gemmc.runtime.devices.architectures import Model, driver_release, model_of
from gemmc.runtime.devices.check_process import FAILED, PASSED, UNDECIDED, Verdict, run_check
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.runtime.support.environment import make_cache_folder
from gemmc.runtime.support.notices import say_once
from gemmc.runtime.support.release import release

VERSION = 1

_MAX_BYTES = 2**20
# A process that holds the lock for longer has probably been suspended.
_LOCK_SECONDS = 300
_POLL_SECONDS = 0.1

# What this process has found. It keeps to one target, whatever becomes of the file.
_verdicts: dict[Model, Verdict] = {}


def check_again(ordinal: int) -> tuple[bool, str]:
    """Checks any GPU's own target now. Returns whether that passed, and what to tell the user."""
    model = model_of(ordinal)
    model.check_supported(ordinal)
    record = _Record(model)
    with record.locked():
        verdict = record.write(run_check(ordinal, model))
    return verdict.outcome == PASSED, verdict.worded(model)


def verdict_for(ordinal: int, model: Model) -> Verdict:
    record = _Record(model)
    if verdict := _verdicts.get(model) or record.read():
        return _verdicts.setdefault(model, verdict)
    with record.locked():
        # Of the processes and threads that start together, one checks and the others read.
        if not (verdict := _verdicts.get(model) or record.read()):
            say_once(f"checking the {model.targets[0]} kernels on {model}, before their first use")
            verdict = record.write(run_check(ordinal, model))
        return _verdicts.setdefault(model, verdict)


class _Record:
    """A verdict's file. One that cannot be read or written only costs another check."""

    def __init__(self, model: Model) -> None:
        self._key = {
            "version": VERSION,
            "gpu": str(model),
            "driver": driver_release(),
            "release": release(),
        }

    def _path(self, suffix: str = "json") -> Path:
        digest = hashlib.sha256(json.dumps(self._key).encode()).hexdigest()
        return make_cache_folder() / f"check-{digest[:16]}.{suffix}"

    def read(self) -> Verdict | None:
        with suppress(Error, OSError, ValueError, RecursionError, LookupError, TypeError):
            stored = json.loads(files.read_at_most(self._path(), _MAX_BYTES))
            is_ours = all(stored[field] == value for field, value in self._key.items())
            if is_ours and stored["outcome"] in (PASSED, FAILED):
                return Verdict(stored["outcome"], str(stored["reason"]))
        return None

    def write(self, verdict: Verdict) -> Verdict:
        if verdict.outcome != UNDECIDED:
            text = json.dumps(self._key | verdict._asdict(), indent=1) + "\n"
            try:
                files.write_atomically(self._path(), text.encode())
            except (Error, OSError) as error:
                say_once(f"the check's verdict lasts only as long as this process: {error}")
        return verdict

    @contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_SECONDS
        with ExitStack() as stack:
            with suppress(Error, OSError):
                lock = stack.enter_context(open(self._path("lock"), "ab"))
                while not _try_lock(lock.fileno()) and time.monotonic() < deadline:
                    time.sleep(_POLL_SECONDS)
                # Closing would not release it, if this process has forked in the meantime.
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            yield


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
