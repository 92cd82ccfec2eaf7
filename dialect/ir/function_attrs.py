"""The attributes through which a function carries its target, config and plan from pass to pass."""

from __future__ import annotations

from mlir import ir

from gemmc.dialect.hardware.targets import DEFAULT_TARGET, Target, find_target
from gemmc.dialect.ir.attributes import read
from gemmc.dialect.plan.config import FIELDS, Config, Preset, parse_preset
from gemmc.dialect.plan.kernel_plan import KernelPlan, parse
from gemmc.runtime.card import Card
from gemmc.runtime.errors import Error

TARGET = "gemm.target"
# The GPU to plan for, if not a typical one of the target.
CARD = "gemm.card"
CONFIG = "gemm.config"
PLAN = "gemm.plan"
SWAPPED = "gemm.swapped"
SIGNATURE = "gemm.signature"
LAUNCHES = "gemm.launches"
WORKSPACE = "gemm.workspace_bytes"
GUARD = "gemm.guard"
DEFINITIONS = "gemm.definitions"
# One launch runs many problems, whose arguments it reads from a table.
TABLE = "gemm.table"
# CTAs loop over the tiles under any schedule, so that the runtime can limit their number.
PERSISTENT = "gemm.persistent"
# The parts of a split may start inside a scale block, so each row or column reads its own.
RAGGED_PARTS = "gemm.ragged_parts"


def target_of(function: ir.OpView) -> Target:
    return find_target(read(function, TARGET, DEFAULT_TARGET)).on(card_of(function))


def card_of(function: ir.OpView) -> Card | None:
    if CARD not in function.attributes:
        return None
    card: Card = parse(Card, read(function, CARD), CARD)
    if not (card.sms and card.l2_bytes):
        raise Error(f"{CARD} needs at least one SM, and some L2")
    return card


def preset_of(function: ir.OpView) -> Preset:
    return parse_preset(read(function, CONFIG))


def open_choices(preset: Preset) -> list[str]:
    missing = [field for field in FIELDS if field not in preset]
    if isinstance(preset.get("warps"), int):
        missing.append("the arrangement of its warps")
    return missing


def config_of(function: ir.OpView) -> Config:
    preset = preset_of(function)
    if missing := open_choices(preset):
        raise Error(
            f"{CONFIG} lacks {', '.join(missing)}; run gemm-select-atom, gemm-select-tiling "
            "and gemm-select-stages first"
        )
    return Config(**preset)


def plan_of(function: ir.OpView) -> KernelPlan:
    if PLAN not in function.attributes:
        raise Error(f"the kernel has no {PLAN}; gemm-tile writes it")
    plan: KernelPlan = parse(KernelPlan, read(function, PLAN), PLAN)
    return plan
