"""Compiles the kernels of many jobs at once, through the disk cache."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from gemmc.dialect.plan.config import Config
from gemmc.frontend.compile.workers import run_all
from gemmc.frontend.jit.kernels import compile_as, store_program, stored_program
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Program
from gemmc.runtime.support.bounded_cache import BoundedCache
from gemmc.tools.profile.plan.problems import parse

_MAX_PROGRAMS = 1024


class Recipe(NamedTuple):
    """All that a program is compiled from. With `table`, one launch runs a group of problems."""

    mlir: str
    target: str
    config: Config
    table: bool
    persistent: bool


class Builder:
    def __init__(self) -> None:
        self._built: BoundedCache[Program | Error] = BoundedCache(_MAX_PROGRAMS)

    def find(self, recipe: Recipe) -> Program | Error | None:
        if found := self._built.get(recipe):
            return found
        stored = stored_program(recipe)
        return None if stored is None else self._built.put(recipe, stored)

    def build(self, recipes: Iterable[Recipe]) -> dict[Recipe, Program | Error]:
        found = {recipe: self.find(recipe) for recipe in recipes}
        missing = [recipe for recipe, program in found.items() if program is None]
        outcomes = run_all([partial(_compile, recipe) for recipe in missing], "compiling")
        for recipe, outcome in zip(missing, outcomes, strict=True):
            found[recipe] = self._built.put(recipe, outcome)
            if isinstance(outcome, Program):
                store_program(recipe, outcome)
        return {recipe: program for recipe, program in found.items() if program is not None}


def _compile(recipe: Recipe) -> Program:
    module, function = parse(recipe.mlir)
    return compile_as(
        module, function, recipe.target, recipe.config, recipe.table, recipe.persistent
    )
