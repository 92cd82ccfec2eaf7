"""The meaning of each instruction, one family a file. Importing a family registers it."""

import importlib
import pkgutil

from ..decoder import decode

__all__ = ["decode"]

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
