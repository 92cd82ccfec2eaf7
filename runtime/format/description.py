"""What a compiled kernel is: plain data that the compiler writes and the runtime reads.

An expression is integer arithmetic in Python's syntax: `+ - * // %`, comparisons, `and`, `or`,
`not`, `min`, `max` and `ceildiv`. Parameters are numbered through the arguments and on through
the results, and a variant's expressions may name these values:

    arg3                  the scalar that parameter 3 holds
    arg0_address          where a tensor starts, in bytes
    arg0_size1            its extent along one of the kernel's axes
    arg0_stride1          the elements between neighbours there; 0 where the extent is at most 1
    workspace             the address of the variant's workspace
    counters              the address of 1024 32-bit zeros, which a launch leaves zero
    resident_clusters     how many clusters of this launch the device runs at once
    repeat                which of a launch's `repeats` this is, from 0

All but the guard may also name the variant's `definitions`.

The `blocks` and `parameters` of a launch with a `table` name no argument, but these:

    table                 the address of the problems' records
    problems              how many there are
    first_item            where this launch starts among their `items`
    total_items           how many of those it runs
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

Expression = str

# A kernel takes at most this much workspace, which starts on so many bytes.
WORKSPACE_MB, WORKSPACE_ALIGNMENT = 64, 256
# How the name of an extent starts if an index picks from it. It is none of a product's own.
INDEXED_EXTENT = "rows"
# It begins the name of each extent of an argument that has a view.
VIEWED_EXTENT = "size"
# The K of each array that is appended to an operand. The product's own K is `k` and all of these.
APPENDED_EXTENTS = ("k1", "k2", "k3")


@dataclass(frozen=True)
class Parameter:
    """An argument or a result, as the caller sees it.

    `shape` is None for a number passed by value. A bare name in it stands for the same extent
    wherever it appears in the signature.

    `axes` turns the caller's array into the kernel's tensor, whose last axis is contiguous. It
    lists for each kernel axis the caller's axes that fold into it, outermost first: `((1,), (0,))`
    is a column-major matrix and `((0, 1), (2,))` folds two leading axes into rows. An axis that
    is left out has extent 1.

    With `packed_axis`, the type is u8 but any integer array serves: the kernel sees its bytes, laid
    along that axis of the caller's, and `shape` counts them.

    With `encoding`, this parameter and the next ones are the arrays of a weight so encoded.
    """

    name: str
    dtype: str
    shape: tuple[Expression, ...] | None
    axes: tuple[tuple[int, ...], ...] = ()
    packed_axis: int | None = None
    encoding: str = ""


@dataclass(frozen=True)
class Signature:
    """`in_place` lists the (argument, result) pairs that may be the very same array."""

    arguments: tuple[Parameter, ...]
    results: tuple[Parameter, ...]
    in_place: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Assumption:
    """A condition that a variant needs. In `message`, `{arg0}` is that parameter's name."""

    condition: Expression
    message: str


@dataclass(frozen=True)
class Definition:
    """A name for a value that follows from the arguments and from the definitions before it."""

    name: str
    value: Expression


@dataclass(frozen=True)
class Scalar:
    """A launch parameter passed by value; `dtype` is a type name, or `i64` or `pointer`."""

    dtype: str
    value: Expression


@dataclass(frozen=True)
class TensorMap:
    """A launch parameter for TMA. Axes run innermost first.

    `strides` are in bytes and omit the innermost axis. `swizzle` is 0, 32, 64 or 128 bytes. An
    empty tensor gives a map that the kernel never uses. With `tf32`, a load rounds f32 to it.

    `rows`, if given, replaces the box's second side. It is no larger, and 0 if the map is unused.
    """

    element_bytes: int
    address: Expression
    sizes: tuple[Expression, ...]
    strides: tuple[Expression, ...]
    box: tuple[int, ...]
    swizzle: int
    tf32: bool = False
    rows: Expression = ""

    @property
    def box_sides(self) -> list[Expression]:
        return [
            self.rows if axis == 1 and self.rows else str(side)
            for axis, side in enumerate(self.box)
        ]


@dataclass(frozen=True)
class Launch:
    """One launch on a one-dimensional grid of `blocks` CTAs, skipped when that is 0.

    It is issued `repeats` times in a row, and its `blocks` and `parameters` evaluated for each.

    An `early` one may start before the kernel ahead of it in the stream has finished, since its
    code waits for that one before it touches global memory.

    Its `entry` is in that `module` of its variant. The `matched` ones of a module all take the
    least of their `resident_clusters`.

    One with a `table` runs many problems. The table lists what each problem's record holds, and
    `items` is one problem's number of work tiles. Those and `repeats` go by the problem, which
    has a `workspace` of its own.
    """

    entry: str
    blocks: Expression
    threads: int
    cluster: int
    shared_bytes: int
    parameters: tuple[Scalar | TensorMap, ...]
    early: bool = False
    table: tuple[Scalar | TensorMap, ...] = ()
    items: Expression = "0"
    repeats: Expression = "1"
    matched: bool = False
    module: int = 0


@dataclass(frozen=True)
class Module:
    """The code that one config gave. Without a cubin the driver compiles the PTX."""

    config: dict[str, Any]
    ptx: str
    cubin: bytes | None


@dataclass(frozen=True)
class Variant:
    """One compiled form of a program. It holds its first module, and any `further` ones."""

    target: str
    config: dict[str, Any]
    guard: tuple[Assumption, ...]
    launches: tuple[Launch, ...]
    workspace_bytes: Expression
    ptx: str
    cubin: bytes | None
    definitions: tuple[Definition, ...] = ()
    further: tuple[Module, ...] = ()

    @property
    def modules(self) -> tuple[Module, ...]:
        return Module(self.config, self.ptx, self.cubin), *self.further

    def of_module(self, number: int) -> Variant:
        """One module's code and launches, as a device loads them."""
        launches = tuple(launch for launch in self.launches if launch.module == number)
        return replace(self, **vars(self.modules[number]), launches=launches, further=())


@dataclass(frozen=True)
class Program:
    """A function of one kernel or several. A call runs the first variant whose guard holds."""

    name: str
    mlir: str
    signature: Signature
    variants: tuple[Variant, ...]
