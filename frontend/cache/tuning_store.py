"""Remembers the config that was fastest for each GPU and problem, in a file that people can read.

Unlike a cache entry, a measurement cannot be made again for free. So the file is never evicted,
and one that this release cannot read is left as it is.

A winner's key is `LHS x RHS -> RESULTS m~M n=N k=K batch=B TARGET #HASH`, where HASH is the first
12 hex digits of the SHA-256 of `_DETAILS`, filled in. The templates below are a file format: their
words are not the names of any class, and must not change. Something new that a workload can say
is appended only for the workloads that say it, so that all others keep their keys.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from gemmc.dialect.hardware.targets import Target, find_target
from gemmc.dialect.plan.config import FIELDS, Config, Preset, parse_preset
from gemmc.dialect.plan.workload import Access, Sizes, Workload
from gemmc.passes.planning import Ranked, best_candidate, ranked, row_class, row_octave
from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.runtime.support.environment import cache_folder, make_cache_folder
from gemmc.runtime.support.notices import say_once

VERSION = 1
FILE_NAME = "tuning.json"
_MAX_BYTES = 64 * 2**20
# A winner serves another M until the model finds that it has fallen this far behind there.
_TOLERANCE = 1.03
# Any M up to this is filed under it.
_LEAST_OCTAVE = 8

_DETAILS = (
    "(Workload(lhs={lhs}, rhs={rhs}, inputs={inputs}, results={results}, epilogue_cost={cost}, "
    "product={product}, gates={gates}, gate_axis={axis!r}, gate_is_split={is_split}, "
    "grouped_axis={tiles.grouped_axis!r}, reshapes={reshapes}, "
    "straddles_groups={tiles.spans_groups}), {preset}, {max_sms})"
)
_ACCESS = (
    "Access(dtype={0.dtype!r}, axes={0.axes}, align={0.align}, scalings={1}, blocks={0.blocks}, "
    "interleaved={0.interleaved})"
)
_SCALING = "Blocking(dtype={0.dtype!r}, outer={0.outer}, depth={0.depth}, has_zeros={0.has_zeros})"
# Whether the sum is exact changes no config, so it is left out.
_PRODUCT = (
    "Product(dtype={0.dtype!r}, op={0.op!r}, acc={0.acc!r}, precision={0.precision!r}, "
    "fast_accum={0.fast_accum}, tail_bits={0.tail_bits})"
)
_RESHAPE = (
    "Reshape(kind={0.kind!r}, before={0.before}, after={0.after}, across_batch={0.across_batch})"
)

_Entry = dict[str, Any]
# The winners of one problem on one GPU, by the class of M that each was measured in, if known.
Winners = dict[int | None, Config]


@dataclass(frozen=True)
class TuningKey:
    """What a search answers. Sizes whose M is filed under one octave share their winners."""

    workload: Workload
    sizes: Sizes
    target: str
    preset: Preset
    max_sms: int | None = None
    # What the cost model plans for, if not a typical card. It is no part of a winner's key.
    card: Card | None = None

    def planned(self, preset: Preset, batch_invariant: bool = False) -> Config:
        """The cost model's choice among the configs that have the fields of `preset`."""
        return best_candidate(*self.problem, preset, batch_invariant).config

    def ranked(self, preset: Preset) -> list[Ranked]:
        return ranked(*self.problem, preset)

    @property
    def problem(self) -> tuple[Workload, Sizes, Target]:
        target = find_target(self.target).on(self.card).limited_to(self.max_sms)
        return self.workload, self.sizes, target

    def tuned(self, gpu: Callable[[], str]) -> Config | None:
        """The remembered winner. Only if any GPU has one is `gpu` asked for its name."""
        found = winners(self)
        return self.serving(found.get(gpu(), {})) if found else None

    def serving(self, found: Winners) -> Config | None:
        """The nearest of those that serves this M."""
        own = row_class(self.sizes.m)
        for rows in sorted(found, key=lambda rows: abs((rows or own) - own)):
            # A winner from another release, or one that was edited, may not be legal.
            with contextlib.suppress(Error):
                winner = self.planned(found[rows].to_dict())
                if rows is None or rows == own or self._serves(winner, rows, own):
                    return winner
        return None

    def _serves(self, winner: Config, measured: int, wanted: int) -> bool:
        """A few more rows may take it a further wave, where the model's own choice would not."""

        def lag(m: int) -> float:
            key = replace(self, sizes=replace(self.sizes, m=m))
            configs = winner, key.planned(self.preset)
            theirs, own = (key.ranked(config.to_dict())[0].cycles for config in configs)
            return theirs / own

        return lag(wanted) <= _TOLERANCE * max(lag(measured), 1)

    def __str__(self) -> str:
        workload, sizes = self.workload, self.sizes
        results = ", ".join(map(_describe, workload.results))
        # Two problems that print alike may still differ in their scales or their epilogue.
        down, across = workload.accumulators
        details = _DETAILS.format(
            lhs=_access(workload.lhs),
            rhs=_access(workload.rhs),
            inputs=_listed(map(_access, workload.inputs)),
            results=_listed(map(_access, workload.results)),
            cost=workload.epilogue_cost,
            product=_PRODUCT.format(workload.product),
            gates=down * across,
            axis="m" if down > 1 else "n",
            is_split=workload.lhs.parts * workload.rhs.parts > 1,
            tiles=workload.tiles,
            reshapes=_listed(map(_RESHAPE.format, workload.reshapes)),
            preset=sorted(self.preset.items()),
            max_sms=self.max_sms,
        )
        details += workload.symmetry or ""
        octave = max(row_octave(sizes.m), _LEAST_OCTAVE)
        return (
            f"{_describe(workload.lhs)} x {_describe(workload.rhs)} -> {results} "
            f"m~{octave} n={sizes.n} k={sizes.k} batch={sizes.batch} "
            f"{self.target} #{hashlib.sha256(details.encode()).hexdigest()[:12]}"
        )


def _describe(access: Access) -> str:
    return f"{access.dtype}[{','.join(access.axes)}]"


def _access(access: Access) -> str:
    text = _ACCESS.format(access, _listed(map(_SCALING.format, access.scalings)))
    return text + " gathered" * access.gathered + " sparse" * access.sparse


def _listed(items: Iterator[str]) -> str:
    texts = list(items)
    return f"({', '.join(texts)}{',' * (len(texts) == 1)})"


def path() -> Path:
    return cache_folder() / FILE_NAME


def winners(tuning_key: TuningKey) -> dict[str, Winners]:
    """By the name of the GPU. A file that cannot be read is reported once, and has none."""
    try:
        file = path()
        status = os.stat(file)
    except (Error, OSError):
        return {}
    return _index(file, status.st_ino, status.st_mtime_ns, status.st_size).get(str(tuning_key), {})


def record(tuning_key: TuningKey, gpu: str, config: Config, seconds: float) -> None:
    """Makes `config` the winner on the GPU of this name. Raises if the file cannot take it."""
    entry = {
        "gpu": gpu,
        "problem": str(tuning_key),
        "config": config.to_dict(),
        "m": tuning_key.sizes.m,
        "microseconds": round(seconds * 1e6, 2),
    }
    file = path()
    with _locked(file):
        known = _read(file) if os.path.lexists(file) else []
        entries = {
            (each["gpu"], each["problem"], _class_of(each)): each for each in [*known, entry]
        }
        lines = ",\n".join(f"  {json.dumps(each)}" for each in entries.values())
        data = f'{{"version": {VERSION}, "winners": [\n{lines}\n]}}\n'.encode()
        if len(data) > _MAX_BYTES:
            raise Error(f"{file}: it is full, at {_MAX_BYTES // 2**20} MiB")
        files.write_atomically(file, data)


@contextlib.contextmanager
def _locked(file: Path) -> Iterator[None]:
    """Writers take turns, so that none drops another's entry. Readers need no lock."""
    try:
        make_cache_folder()
        with open(file.with_suffix(".lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
    except OSError as error:
        raise Error(f"{file}: cannot write it: {error.strerror}") from None


@lru_cache(maxsize=1)
def _index(file: Path, *_revision: int) -> dict[str, dict[str, Winners]]:
    try:
        entries = _read(file)
    except Error as error:
        say_once(f"no tuned config is used: {error}")
        return {}
    index: dict[str, dict[str, Winners]] = {}
    for entry in entries:
        found = index.setdefault(entry["problem"], {}).setdefault(entry["gpu"], {})
        found[_class_of(entry)] = _config_of(entry)
    return index


def _class_of(entry: _Entry) -> int | None:
    return row_class(m) if type(m := entry.get("m")) is int else None


def _read(file: Path) -> list[_Entry]:
    data = files.read_at_most(file, _MAX_BYTES)
    try:
        return _entries_of(json.loads(data)) if data.strip() else []
    except (ValueError, RecursionError) as error:
        raise Error(f"{file}: it is damaged ({error}); repair it, or move it away") from None
    except Error as error:
        raise Error(f"{file}: {error}") from None


def _entries_of(contents: Any) -> list[_Entry]:
    if not isinstance(contents, dict) or not isinstance(contents.get("version"), (int, float)):
        raise ValueError("it states no version as a number")
    if contents["version"] != VERSION:
        raise Error(
            f"it has format version {contents['version']!r}, and this gemmc reads version "
            f"{VERSION}; upgrade gemmc, or move the file away"
        )
    entries = contents.get("winners")
    if contents.keys() != {"version", "winners"} or not isinstance(entries, list):
        raise ValueError("it must hold 'version' and a list of 'winners', and nothing else")
    for number, entry in enumerate(entries, 1):
        try:
            _config_of(entry)
        except Error as error:
            raise ValueError(f"winner {number}: {error}") from None
    return entries


def _config_of(entry: Any) -> Config:
    texts = isinstance(entry, dict) and all(type(entry.get(k)) is str for k in ("gpu", "problem"))
    if not texts:
        raise Error("it needs the texts 'gpu' and 'problem'")
    fields = parse_preset(entry.get("config"))
    if missing := [name for name in FIELDS if name not in fields]:
        raise Error(f"its config lacks '{missing[0]}'")
    if isinstance(fields["warps"], int):
        raise Error("its config gives 'warps' as a total, and must give both sides")
    return Config(**fields)
