"""Settings in the environment."""

import os
import sys
from pathlib import Path

from gemmc.runtime.errors import Error


def whole_number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or len(text) > 40:
        raise Error(f"{name} is {text!r}; it must be a whole number, such as {default}")
    return int(text)


def cache_folder() -> Path:
    if chosen := os.environ.get("GEMMC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    default = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or default)
    if not os.path.isabs(base):
        raise Error("the user has no cache folder")
    return Path(base, "gemmc")


def make_cache_folder() -> Path:
    # Entries are code that runs, so a folder that we create is the user's alone.
    cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    return cache_folder()
