"""Plans a request: which kernels run on which subjects, and what their rows will say."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmc.dialect.hardware.targets import Target
from gemmc.dialect.plan.config import Config
from gemmc.frontend.jit.tuning import shortlist
from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.sweep_flags import BLOCK, GEMM, GROUPED, SPARSE, Point, as_text
from gemmc.tools.profile.cli.type_names import in_report
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.plan import operations
from gemmc.tools.profile.plan.config_filters import (
    FilteredConfigs,
    Ignored,
    choose_target,
    kernel_arguments,
    select,
    target_numbered,
)
from gemmc.tools.profile.plan.kernel_names import capability, kernel_name, matches
from gemmc.tools.profile.plan.problems import Subject
from gemmc.tools.profile.plan.sweep import Request, resolve
from gemmc.tools.profile.plan.user_functions import UserFunction
from gemmc.tools.profile.worker import DeviceInfo

# What CUTLASS reports for a kernel that runs on every newer GPU.
_NO_LIMIT = 1024


@dataclass(frozen=True)
class Job:
    """One subject, and the configs that are measured on it side by side."""

    request: Request
    point: Point
    subject: Subject
    target: Target
    selection: FilteredConfigs
    configs: list[Config]

    @property
    def launches_early(self) -> bool:
        return self.target.has_dependent_launch and self.point.get("use_pdl", True)

    def name(self, config: Config) -> str:
        return kernel_name(self.subject, self.target, config)

    def arguments(self, config: Config | None) -> dict[str, str]:
        """Without a config, those of the problem alone."""
        subject, sizes = self.subject, self.subject.largest
        found: Point = self.point | subject.product.tensors
        found |= dict(zip(BLOCK, subject.product.block, strict=False))
        found |= {
            "gemm_kind": {GROUPED: "grouped", SPARSE: SPARSE}.get(subject.operation, "universal"),
            **{"m": sizes.m, "n": sizes.n, "k": sizes.k, "batch_count": sizes.batch},
            "num_groups": len(subject.shapes),
            "alpha": subject.source.numbers.get("alpha", 1),
            "beta": subject.source.numbers.get("beta", 0),
            "accum": in_report(subject.product.types.accum),
        }
        choices = self._choices(config or self.configs[0])
        return as_text(found | (choices if config else dict.fromkeys(choices, "")))

    def _choices(self, config: Config) -> Point:
        point, target = self.point, self.target
        order = point.get("raster_order", "heuristic")
        shapes = kernel_arguments(config)
        return {
            **shapes,
            **{f"cluster_{axis}_fallback": shapes[f"cluster_{axis}"] for axis in "mnk"},
            "split_k_mode": point.get("split_k_mode", "serial"),
            "split_k_slices": config.split_k if isinstance(config.split_k, int) else 1,
            "raster_order": order,
            "swizzle_size": 1 if order == "along_m" else config.raster,
            "use_pdl": self.launches_early,
            "enable_sm90_mixed_dtype_shuffle_test": False,
            "op_class": "tensorop",
            "min_cc": capability(target),
            "max_cc": capability(target) if target.name.endswith("a") else _NO_LIMIT,
        }


class Gap(NamedTuple):
    """A part of the sweep that has no kernel."""

    request: Request
    operation: str
    reason: NoKernel


def named_target(options: Options) -> str:
    number = options.compute_capability
    return target_numbered(number) if number else options.target


class JobPlanner:
    def __init__(self, options: Options, device: DeviceInfo) -> None:
        self._options = options
        self._device = device
        self._function = UserFunction(options.input) if options.input else None
        self._target = named_target(options)

    def plan(self, request: Request) -> Iterator[Job | Gap]:
        operation = request.operation or GEMM
        try:
            if request.pattern and any(
                matches(each, request.pattern) for each in self._options.ignore_kernels
            ):
                raise Ignored("--ignore-kernels leaves it out")
            operation, point = resolve(request)
            for subject in self._subjects(operation, point):
                try:
                    yield self._job(request, point, subject)
                except NoKernel as refusal:
                    yield Gap(request, operation, refusal)
        except NoKernel as refusal:
            yield Gap(request, operation, refusal)

    def _subjects(self, operation: str, point: Point) -> Iterator[Subject | NoKernel]:
        if self._function is None:
            return operations.subjects_for(operation, point)
        if operation != GEMM:
            raise Error(f"{self._options.input} is the operation, so it cannot be {operation} too")
        return iter([self._function.subject_for(point)])

    def _job(self, request: Request, point: Point, subject: Subject | NoKernel) -> Job:
        if isinstance(subject, NoKernel):
            raise subject
        options, device = self._options, self._device
        target = choose_target(point, self._target or subject.source.target, device.target)
        selection = select(subject, target, point, options, device)
        count = options.candidates if options.searches else 1
        configs = shortlist(selection.entries[0].config, selection.entries, count)
        return Job(request, point, subject, target, selection, configs)
