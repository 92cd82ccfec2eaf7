"""Launches a kernel on a GPU in a few microseconds.

It serves the usual call, and declines any other before it has queued anything. The caller then
takes the general way through `variants`, which also words the errors.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

from gemmc.runtime.arrays import ArrayLibrary
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.conditions import MAX_ELEMENTS
from gemmc.runtime.call.variants import MAX_CTAS, CompiledVariant
from gemmc.runtime.devices.contexts import Context, queries
from gemmc.runtime.devices.driver import raw_driver, raw_failure
from gemmc.runtime.devices.frames import Frame, FrameLayout
from gemmc.runtime.devices.gpu import Gpu, open_gpu
from gemmc.runtime.devices.tensor_maps import mend
from gemmc.runtime.format.description import Expression, Launch, Scalar, TensorMap
from gemmc.runtime.format.expressions import function_of, python_source
from gemmc.runtime.format.scalars import STRUCT_CODES

_MAX_PACKED_CALLS = 4096
_PLACES = ("stream", "workspace", "counters")

# A call's packer, its workspace's size, and a frame's bytes with the `_PLACES` that they hold.
_Packed = tuple["_Packer", int, tuple[int, int, int] | None, bytes]


class Launcher:
    """One kernel on one GPU, in any of its contexts. Threads may share it."""

    def __init__(self, variants: Sequence[CompiledVariant], checker: Checker, ordinal: int) -> None:
        self.ordinal = ordinal
        self._variants = variants
        self._names = checker.value_names
        self._sites: dict[Context | None, _Site] = {}
        self._number_count = checker.number_count if checker.float_names else 0
        self._number_bytes = struct.Struct(f"{self._number_count}d").pack
        self._queries = queries()
        self._launch = raw_driver().cuLaunchKernelEx

    def run(
        self,
        values: tuple[Any, ...],
        library: ArrayLibrary,
        stream: int | None,
        site: _Site | None = None,
    ) -> bool:
        """`values` follow the checker's `value_names`. False if the call is not a usual one."""
        handle = library.current_stream(self.ordinal) if stream is None else stream
        site = site or self._sites.get(self._queries.context_of(handle, True))
        if site is None:
            gpu = open_gpu(self.ordinal, handle)
            with gpu.current():
                return self.run(values, library, stream, self._site_in(gpu))
        key: Hashable = values
        if self._number_count:
            # As numbers, 0.0 and -0.0 would be one key.
            key = values, self._number_bytes(*values[: self._number_count])
        packed = site.packed.get(key) or site.choose(values)
        if packed is None:
            return False
        packer, size, old_places, image = packed
        workspace = 0
        if size:
            # Freed on return. The allocator reuses it only later on the same stream, or graph.
            _owner, workspace = library.empty("u8", (size,), (1,), self.ordinal, stream)
        places = handle, workspace, packer.needs_counters and site.gpu.counters.address(handle)
        try:
            frame = packer.frames.pop()
        except IndexError:
            frame = Frame(packer.layout)
        try:
            if places == old_places:
                frame.memory[:] = image
            elif not packer.fill(frame, values, places):
                return False
            elif site.admits(key):
                site.packed[key] = packer, size, places, frame.memory.tobytes()
            for ctas, arguments in frame.launches:
                if ctas and (status := self._launch(*arguments)):
                    raise raw_failure("cuLaunchKernelEx", status)
            return True
        finally:
            packer.frames.append(frame)

    def _site_in(self, gpu: Gpu) -> _Site:
        if gpu.context_key not in self._sites:
            usable = (each for each in self._variants if gpu.refusal(each.variant) is None)
            packers = [_Packer(each, self._names, gpu) for each in usable]
            self._sites[gpu.context_key] = _Site(gpu, packers)
        return self._sites[gpu.context_key]


class _Site:
    """What a launcher keeps for one context."""

    def __init__(self, gpu: Gpu, packers: Sequence[_Packer]) -> None:
        self.gpu = gpu
        self.packed: dict[Hashable, _Packed] = {}
        self._packers = packers
        self._seen_once: set[int] = set()

    def choose(self, values: tuple[Any, ...]) -> _Packed | None:
        try:
            for packer in self._packers:
                if packer.accepts(*values):
                    size = packer.has_workspace and packer.workspace_bytes(*values)
                    is_usual = packer.is_packable and 0 <= size <= MAX_ELEMENTS
                    return (packer, size, None, b"") if is_usual else None
        except ZeroDivisionError:
            pass
        return None

    def admits(self, key: Hashable) -> bool:
        """Whether to keep a call, which is so from its second time. Many never come again."""
        if (digest := hash(key)) not in self._seen_once:
            if len(self._seen_once) >= _MAX_PACKED_CALLS:
                self._seen_once.clear()
            self._seen_once.add(digest)
            return False
        if len(self.packed) >= _MAX_PACKED_CALLS:
            self.packed.clear()
        return True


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
        self.has_workspace = variant.workspace_bytes != "0"
        self.needs_counters = compiled.needs_counters
        self.is_packable = all(
            parameter.dtype in STRUCT_CODES
            for launch in variant.launches
            for parameter in launch.parameters
            if isinstance(parameter, Scalar)
        )
        self.frames: list[Frame] = []

    def fill(self, frame: Frame, values: tuple[Any, ...], places: tuple[int, ...]) -> bool:
        try:
            if not self._pack(frame.memory, *values, *places):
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
        held: dict[str, str] = {}

        def require(text: Expression, resident: int, test: str) -> None:
            """A value that is checked is often a field too, and is worked out once."""
            (source,) = self._sources([text], resident)
            if source not in held and not text.isidentifier():
                held[source] = f"checked{len(held)}"
                conditions.append(test.format(f"({held[source]} := {source})"))
            else:
                conditions.append(test.format(held.get(source, source)))

        loaded = zip(*self._compiled.load(self._gpu), self.layout.fields, strict=True)
        for entry, resident, texts in loaded:
            for text, test in _limits(entry.launch):
                require(text, resident, test)
            fields += [held.get(source, source) for source in self._sources(texts, resident)]
        pack = f"not pack_into(memory, 0, {', '.join(fields)})"
        return function_of(
            ["memory", *self._names, *_PLACES],
            self._after_definitions(" and ".join([*dict.fromkeys(conditions), pack])),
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


def _limits(launch: Launch) -> Iterator[tuple[Expression, str]]:
    """Values, each with a test of it as `{}`. The driver checks the rest of a tensor map itself."""
    yield launch.blocks, f"0 <= {{}} <= {MAX_CTAS}"
    if launch.cluster > 1:
        yield launch.blocks, f"{{}} % {launch.cluster} == 0"
    if launch.repeats != "1":
        yield launch.repeats, "{} == 1"
    for each in launch.parameters:
        if isinstance(each, TensorMap):
            yield from ((size, f"0 < {{}} <= {2**31}") for size in each.sizes)
            if each.rows:
                yield each.rows, f"{{}} <= {each.box[1]}"
