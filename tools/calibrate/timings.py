"""Measured times, and their file: JSON, compressed by xz.

They name a kind of work, sizes and a config, and nothing of the cost model. So they serve a later
model too, for as long as the kernels are much the same.
"""

from __future__ import annotations

import json
import lzma
import math
import os
from dataclasses import asdict, astuple, dataclass
from typing import NamedTuple

from gemmc.dialect.hardware.targets import find_target
from gemmc.dialect.plan.config import FIELDS, Config, parse_preset
from gemmc.dialect.plan.kernel_plan import parse
from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.tools.calibrate.kinds import KINDS

VERSION = 1
_MAX_BYTES = 2**26


class Point(NamedTuple):
    """Some configs' seconds on one problem. They were timed side by side, so their ratios hold."""

    kind: str
    sizes: Sizes
    seconds: dict[Config, float]

    @property
    def is_held_out(self) -> bool:
        return KINDS[self.kind].layer_of(self.sizes).is_held_out


@dataclass(frozen=True)
class Timings:
    target: str
    card: Card
    points: list[Point]

    def encoded(self) -> bytes:
        configs = dict.fromkeys(config for point in self.points for config in point.seconds)
        numbers = {config: number for number, config in enumerate(configs)}
        contents = {
            "version": VERSION,
            "target": self.target,
            "card": asdict(self.card),
            "configs": [config.to_dict() for config in configs],
            "points": [
                {
                    "kind": kind,
                    "sizes": astuple(sizes),
                    "configs": [numbers[config] for config in seconds],
                    "microseconds": [float(f"{each * 1e6:.4g}") for each in seconds.values()],
                }
                for kind, sizes, seconds in self.points
            ],
        }
        return lzma.compress(json.dumps(contents, separators=(",", ":")).encode())


def read(path: str | os.PathLike[str]) -> Timings:
    data = files.read_at_most(path, _MAX_BYTES)
    try:
        contents = json.loads(lzma.LZMADecompressor().decompress(data, 4 * _MAX_BYTES))
        if contents["version"] != VERSION:
            raise Error(
                f"it has format version {contents['version']!r}, and this gemmc reads version "
                f"{VERSION}; upgrade gemmc, or move the file away"
            )
        configs = [Config(*map(parse_preset(x).__getitem__, FIELDS)) for x in contents["configs"]]
        card = contents["card"] | {"clusters": tuple(contents["card"]["clusters"])}
        points = []
        for each in contents["points"]:
            numbered = zip(each["configs"], each["microseconds"], strict=True)
            seconds = {configs[number]: micro / 1e6 for number, micro in numbered}
            if not all(0 < value < math.inf for value in (*each["sizes"], *seconds.values())):
                raise ValueError("a size or a time is not positive")
            if each["kind"] not in KINDS:
                raise Error(
                    f"it has work of the unknown kind {each['kind']!r}; upgrade gemmc, or move "
                    "the file away"
                )
            points.append(Point(each["kind"], Sizes(*each["sizes"]), seconds))
        return Timings(find_target(contents["target"]).name, parse(Card, card, "card"), points)
    except (lzma.LZMAError, ValueError, TypeError, LookupError, RecursionError) as error:
        raise Error(f"{os.fspath(path)}: it is damaged ({error!r}); move it away") from None
    except Error as error:
        raise Error(f"{os.fspath(path)}: {error}") from None
