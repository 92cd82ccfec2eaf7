"""A layer's plan: in memory, else on disk, else by a search, which takes tenths of a second."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import lru_cache
from typing import Any

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config, Preset, parse_preset
from gemmc.dialect.plan.workload import Sizes, Workload
from gemmc.frontend.cache import disk
from gemmc.frontend.cache.tuning_store import TuningKey
from gemmc.passes.planning import LayerPlan, plan_layer, with_depth_class
from gemmc.passes.planning.correction import correction_for


def layer_plan(key: TuningKey, preset: Preset, batch_invariant: bool) -> LayerPlan:
    workload, sizes, target = key.problem
    layer = replace(with_depth_class(workload, sizes), m=0)
    return _plan(workload, layer, target, tuple(preset.items()), batch_invariant)


@lru_cache(maxsize=1024)
def _plan(
    workload: Workload,
    sizes: Sizes,
    target: Target,
    fields: tuple[tuple[str, Any], ...],
    batch_invariant: bool,
) -> LayerPlan:
    # A calibration changes the choices, and is no part of the compiler's source.
    factor = correction.encoded() if (correction := correction_for(target)) else None
    name = disk.entry_name("plan", workload, sizes, target, fields, batch_invariant, factor)
    if (stored := disk.read(name)) is not None:
        configs, choices = json.loads(stored)
        return LayerPlan([Config(**parse_preset(each)) for each in configs], choices)
    plan = plan_layer(workload, sizes, target, dict(fields), batch_invariant)
    disk.write(name, json.dumps([[each.to_dict() for each in plan.configs], plan.choices]).encode())
    return plan
