"""Registers every lowering rule, by importing the modules that hold them."""

import importlib
import pkgutil

from gemmc.lowering import copy, epilogue, launch, mma


def register_rules() -> None:
    for package in (copy, epilogue, launch, mma):
        for module in pkgutil.iter_modules(package.__path__):
            importlib.import_module(f"{package.__name__}.{module.name}")
