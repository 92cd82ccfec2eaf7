"""Remarks to the user that are no errors."""

import functools
import sys


@functools.cache
def say_once(message: str) -> None:
    print(f"gemmc: {message}", file=sys.stderr)
