"""The choices that turn a problem into one particular kernel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral
from typing import Any

from gemmc.runtime.errors import Error


@dataclass(frozen=True)
class Schedule:
    """How CTAs take tiles, and how a CTA's warps share the work."""

    name: str
    # One CTA per SM loops over tiles, instead of one CTA per tile.
    persistent: bool = False
    # A warpgroup of its own copies the operands.
    specialized: bool = False
    # Copies of the consumer role, which each own a tile and take turns on the tensor cores.
    consumer_groups: int = 1


SCHEDULES = {
    schedule.name: schedule
    for schedule in (
        Schedule("multistage"),
        Schedule("cooperative", persistent=True, specialized=True),
        Schedule("pingpong", persistent=True, specialized=True, consumer_groups=2),
    )
}


# As `split_k`: stream-K, which cuts only the tiles of the last wave, and wherever suits it.
STREAM = "stream"
# As the `atom` of a kernel without a product. A tile of a row sweep holds whole rows, and one of a
# column sweep whole columns.
SWEEP, ROW_SWEEP, COLUMN_SWEEP = SWEEPS = "sweep", "row_sweep", "column_sweep"
# The fields that the host passes at launch, each with the least value that it passes. A kernel
# that cuts no K, or cuts it as a stream, has other code than those that cut it evenly.
LAUNCH_PARAMETERS = {"raster": 1, "split_k": 2}


@dataclass(frozen=True)
class Config:
    """Every choice, made. `tile`, `warps` and `cluster` describe the product after `swap_ab`."""

    atom: str
    tile: tuple[int, int, int]
    warps: tuple[int, int]
    stages: int
    cluster: tuple[int, int]
    schedule: str
    split_k: int | str
    swap_ab: bool
    raster: int
    # Whether only one triangle's tiles are computed. It is None unless the results are symmetric.
    triangle: bool | None = None

    @property
    def tile_warps(self) -> int:
        """The warps that share one tile."""
        return math.prod(self.warps)

    @property
    def launch_parameters(self) -> dict[str, int]:
        values = ((name, getattr(self, name), least) for name, least in LAUNCH_PARAMETERS.items())
        return {name: value for name, value, least in values if value != STREAM and value >= least}

    @property
    def as_compiled(self) -> Config:
        """One config that stands for all that have this one's code."""
        least: dict[str, Any] = {name: LAUNCH_PARAMETERS[name] for name in self.launch_parameters}
        return replace(self, **least)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


_ALL_FIELDS = tuple(field.name for field in fields(Config))
# The fields that every kernel has.
FIELDS = tuple(field.name for field in fields(Config) if field.default is not None)
# Some of a config's fields, as `parse_preset` returns them.
Preset = dict[str, Any]

_AXES = {"tile": "m, n, k", "warps": "m, n", "cluster": "m, n"}


def cross(extents: Iterable[int]) -> str:
    """As in 128x256x64."""
    return "x".join(map(str, extents))


def parse_preset(given: object) -> Preset:
    """Checks the form of a user's fields. Whether they are legal depends on the problem."""
    if given is None:
        return {}
    listed = ", ".join(_ALL_FIELDS)
    if not isinstance(given, Mapping):
        raise Error(f"a config is a dictionary with any of {listed}; got {given!r}")
    for name in given:
        if name not in _ALL_FIELDS:
            raise Error(f"a config has no field '{name}'; its fields are {listed}")
    names = (name for name in _ALL_FIELDS if given.get(name) is not None)
    return {name: _parse_field(name, given[name]) for name in names}


def _parse_field(name: str, value: Any) -> Any:
    if name in _AXES:
        return _parse_extents(name, value)
    if name in ("swap_ab", "triangle"):
        valid, wanted = isinstance(value, bool), "true or false"
    elif name == "atom":
        valid, wanted = isinstance(value, str), "the name of an MMA atom"
    elif name == "schedule":
        valid = isinstance(value, str) and value in SCHEDULES
        wanted = f"one of {', '.join(SCHEDULES)}"
    elif _is_count(value):
        return int(value)
    elif name == "split_k":
        valid, wanted = isinstance(value, str) and value == STREAM, f"positive or '{STREAM}'"
    else:
        valid, wanted = False, "a positive integer"
    if not valid:
        raise Error(f"config field '{name}' is {wanted}; got {value!r}")
    return value


def _parse_extents(name: str, value: Any) -> tuple[int, ...] | int:
    if name == "warps" and _is_count(value):
        return int(value)  # A total, whose arrangement is left to the selection.
    rank = len(_AXES[name].split(","))
    extents = list(value) if isinstance(value, (tuple, list)) else [value, 1]
    if extents[rank:] == [1]:
        extents.pop()  # CUTLASS writes a trailing 1 for K.
    if len(extents) != rank or not all(map(_is_count, extents)):
        raise Error(
            f"config field '{name}' is {rank} positive integers ({_AXES[name]}); got {value!r}"
        )
    return tuple(map(int, extents))


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) < 2**31
