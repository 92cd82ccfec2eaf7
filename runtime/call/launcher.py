"""Launches a kernel on a GPU in a few microseconds.

It serves the usual call, and declines any other before it has queued anything. The caller then
takes the general way through `variants`, which also words the errors.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

from gemmc.runtime.arrays import ArrayLibrary
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.conditions import MAX_ELEMENTS
from gemmc.runtime.call.variants import MAX_CTAS, CompiledVariant
from gemmc.runtime.devices.driver import raw_driver, raw_failure
from gemmc.runtime.devices.frames import Frame, FrameLayout
from gemmc.runtime.devices.gpu import Gpu, open_gpu
from gemmc.runtime.devices.tensor_maps import mend
from gemmc.runtime.format.description import Expression, Launch, Scalar, TensorMap
from gemmc.runtime.format.expressions import function_of, python_source
from gemmc.runtime.format.scalars import STRUCT_CODES

_MAX_PACKED_CALLS = 4096
_PLACES = ("stream", "workspace", "counters")


class Launcher:
    """One kernel on one GPU, in any of its contexts. Threads may share it."""

    def __init__(self, variants: Sequence[CompiledVariant], checker: Checker, ordinal: int) -> None:
        self.ordinal = ordinal
        self._variants = variants
        self._names = checker.value_names
        self._packers: dict[Gpu, list[_Packer]] = {}
        self._number_count = checker.number_count if checker.float_names else 0
        self._number_bytes = struct.Struct(f"{self._number_count}d").pack
        self._get_context = raw_driver().cuCtxGetCurrent
        self._launch = raw_driver().cuLaunchKernelEx
        # For each call that was seen: its packer, its workspace's size, and a frame's bytes with
        # the stream and the scratch addresses that they hold.
        self._packed: dict[Hashable, tuple[_Packer, int, tuple[int, int, int] | None, bytes]] = {}

    def run(self, values: tuple[Any, ...], library: ArrayLibrary, stream: int | None) -> bool:
        """`values` follow the checker's `value_names`. False if the call is not a usual one."""
        handle = library.current_stream(self.ordinal) if stream is None else stream
        gpu = open_gpu(self.ordinal, handle)
        key: Hashable = gpu, values
        if self._number_count:
            # As numbers, 0.0 and -0.0 would be one key.
            key = gpu, values, self._number_bytes(*values[: self._number_count])
        packed = self._packed.get(key) or self._choose(values, gpu)
        if packed is None:
            return False
        packer, size, old_places, image = packed
        try:
            frame = packer.frames.pop()
        except IndexError:
            frame = Frame(packer.layout)
        try:
            if self._get_context(frame.context_pointer) or frame.context.value != gpu.context:
                with gpu.current():
                    return self.run(values, library, stream)
            workspace = 0
            if size:
                # Freed on return. The allocator reuses it only later on the same stream, or graph.
                _owner, workspace = library.empty("u8", (size,), (1,), self.ordinal, stream)
            places = handle, workspace, packer.needs_counters and gpu.counters.address(handle)
            if places == old_places:
                frame.memory[:] = image
            elif packer.fill(frame, values + places):
                if len(self._packed) >= _MAX_PACKED_CALLS:
                    self._packed.clear()
                self._packed[key] = packer, size, places, frame.memory.tobytes()
            else:
                return False
            for ctas, arguments in frame.launches:
                if ctas and (status := self._launch(*arguments)):
                    raise raw_failure("cuLaunchKernelEx", status)
            return True
        finally:
            packer.frames.append(frame)

    def _choose(self, values: tuple[Any, ...], gpu: Gpu) -> tuple[_Packer, int, None, bytes] | None:
        if gpu not in self._packers:
            usable = (each for each in self._variants if gpu.refusal(each.variant) is None)
            self._packers[gpu] = [_Packer(each, self._names, gpu) for each in usable]
        try:
            for packer in self._packers[gpu]:
                if packer.accepts(*values):
                    size = packer.workspace_bytes(*values)
                    is_usual = packer.is_packable and 0 <= size <= MAX_ELEMENTS
                    return (packer, size, None, b"") if is_usual else None
        except ZeroDivisionError:
            pass
        return None


class _Packer:
    """A variant's expressions as Python functions. Its code is loaded when it is first chosen."""

    def __init__(self, compiled: CompiledVariant, names: Sequence[str], gpu: Gpu) -> None:
        self._compiled = compiled
        self._names = names
        self._gpu = gpu
        self._encode = raw_driver().cuTensorMapEncodeTiled
        variant = compiled.variant
        self._defined = {each.name: f"defined{i}" for i, each in enumerate(variant.definitions)}
        conditions = [assumption.condition for assumption in variant.guard]
        self.accepts = function_of(names, " and ".join(self._sources(conditions, 0)) or "True")
        self.needs_counters = compiled.needs_counters
        self.is_packable = all(
            parameter.dtype in STRUCT_CODES
            for launch in variant.launches
            for parameter in launch.parameters
            if isinstance(parameter, Scalar)
        )
        self.frames: list[Frame] = []

    def fill(self, frame: Frame, values: tuple[Any, ...]) -> bool:
        try:
            if not self._pack(frame.memory, *values):
                return False
        except (struct.error, OverflowError, ZeroDivisionError):
            return False
        encode = self._encode
        for rows, arguments in frame.encodings:
            if rows and encode(*arguments):
                return False
        if self._gpu.mends_maps:
            for each in frame.maps:
                mend(*each)
        return True

    @cached_property
    def layout(self) -> FrameLayout:
        return FrameLayout(self._compiled.load(self._gpu)[0])

    @cached_property
    def workspace_bytes(self) -> Callable[..., Any]:
        resident = max(self._compiled.load(self._gpu)[1], default=1)
        (size,) = self._sources([self._compiled.variant.workspace_bytes], resident)
        return function_of(self._names, self._after_definitions(size))

    @cached_property
    def _pack(self) -> Callable[..., Any]:
        """Writes the fields to the memory that it is given, and tells whether they are usual."""
        conditions, fields = [], []
        loaded = zip(*self._compiled.load(self._gpu), self.layout.fields, strict=True)
        for index, (entry, resident, texts) in enumerate(loaded):
            ctas, *others = self._sources(texts, resident)
            name, cluster = f"ctas{index}", entry.launch.cluster
            conditions += [f"0 <= ({name} := {ctas}) <= {MAX_CTAS}", f"{name} % {cluster} == 0"]
            conditions += self._sources(_size_limits(entry.launch), resident)
            if entry.launch.repeats != "1":
                conditions += [f"{self._sources([entry.launch.repeats], resident)[0]} == 1"]
            fields += [name, *others]
        pack = f"not pack_into(memory, 0, {', '.join(fields)})"
        return function_of(
            ["memory", *self._names, *_PLACES],
            self._after_definitions(" and ".join([*conditions, pack])),
            pack_into=struct.Struct(self.layout.format).pack_into,
        )

    def _after_definitions(self, source: str) -> str:
        if not self._defined:
            return source
        values = self._sources([each.value for each in self._compiled.variant.definitions], 0)
        steps = map("{} := {}".format, self._defined.values(), values)
        return f"({', '.join(steps)}, {source})[-1]"

    def _sources(self, texts: Sequence[Expression], resident_clusters: int) -> list[str]:
        names = {name: name for name in (*self._names, *_PLACES)}
        names |= self._defined | {"resident_clusters": str(resident_clusters), "repeat": "0"}
        return [python_source(text, names) for text in texts]


def _size_limits(launch: Launch) -> list[Expression]:
    """The driver checks the rest of a tensor map itself."""
    maps = [parameter for parameter in launch.parameters if isinstance(parameter, TensorMap)]
    sizes = [f"0 < ({size}) <= {2**31}" for each in maps for size in each.sizes]
    rows = [f"({each.rows}) <= {each.box[1]}" for each in maps if each.rows]
    return list(dict.fromkeys(sizes + rows))
