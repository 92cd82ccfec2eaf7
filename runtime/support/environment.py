"""Settings in the environment."""

import os

from gemmc.runtime.errors import Error


def whole_number(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or len(text) > 40:
        raise Error(f"{name} is {text!r}; it must be a whole number, such as {default}")
    return int(text)
