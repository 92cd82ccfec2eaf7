"""The problems of a run: the cross product of the arguments, or the rows of a test list."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gemmc.runtime.errors import Error
from gemmc.tools.profile.cli import list_files
from gemmc.tools.profile.cli.options import Options
from gemmc.tools.profile.cli.sweep_flags import (
    ARGUMENT_NAMED,
    ARGUMENTS,
    BLOCK,
    BLOCK_SCALED,
    BLOCKWISE,
    COLUMNS,
    GEMM,
    GROUPED,
    GROUPING,
    SPARSE,
    Point,
    as_text,
    normal,
    parse_argument,
)
from gemmc.tools.profile.cli.type_names import ANY, Tensor, admits
from gemmc.tools.profile.cli.values import NoKernel, check_count, suggestion, warn
from gemmc.tools.profile.plan.defaults import F32_SCALES
from gemmc.tools.profile.plan.kernel_names import decode
from gemmc.tools.profile.rows import FIRST_COLUMNS, LAST_COLUMNS

_NAME_COLUMNS = ("operation", "kernel", "kernels", "kernel_name", "name", "procedural_name")
# A report may serve as a test list, and these say nothing of what to run.
_RESULT_COLUMNS = {normal(column) for column in (*FIRST_COLUMNS, *LAST_COLUMNS)}
_NEUTRAL = {"batch_count": 1, "split_k_slices": 1, "split_k_mode": "serial"}


class Request(NamedTuple):
    """`asked` lists the values that made it, each as the user can recognise it."""

    problem: int
    operation: str | None
    pattern: str
    arguments: Point
    asked: tuple[str, ...]


class _Space(NamedTuple):
    patterns: Sequence[str]
    sweep: dict[str, Sequence[Any]]
    where: str = ""


class Sweep:
    def __init__(self, options: Options) -> None:
        self._operations: Sequence[str | None] = list(dict.fromkeys(options.operation)) or [None]
        self._spaces = (
            _read_test_list(options)
            if options.testlist_file
            else [_Space(options.patterns or [""], options.sweep)]
        )
        self.count = len(self._operations) * sum(
            len(space.patterns) * math.prod(map(len, space.sweep.values()))
            for space in self._spaces
        )
        check_count(self.count)

    def __iter__(self) -> Iterator[Request]:
        """Earlier arguments change fastest."""
        for operation in self._operations:
            numbers = itertools.count(1)
            for patterns, sweep, where in self._spaces:
                names = [name for name in reversed(ARGUMENTS) if name in sweep]
                for values in itertools.product(*map(sweep.__getitem__, names)):
                    problem, point = next(numbers), dict(zip(names, values, strict=True))
                    flags = [
                        f"--{name}={value}" for name, value in reversed(as_text(point).items())
                    ]
                    for pattern in patterns:
                        named = [f"--kernels={pattern}"] if pattern else []
                        asked = (where,) if where else (*named, *flags)
                        yield Request(problem, operation, pattern, point, asked)


def resolve(request: Request) -> tuple[str, Point]:
    """The operation, and all that the flags and the kernel's name ask for together."""
    point = dict(request.arguments)
    named = dict(decode(request.pattern)) if request.pattern else {}
    # In CUTLASS the slices are no part of a kernel, and one slice leaves stream-K as it is.
    if (slices := point.get("split_k_slices")) and (slices > 1 or "split_k" not in named):
        named["split_k"] = slices
    if not point.get("stages"):
        point.pop("stages", None)
    for side in "AB":
        if encoding := point.get(f"runtime_input_datatype_{side.lower()}"):
            point = merged(point, {side: Tensor(encoding)})
    point = merged(point, named)
    point = merged(point, {"operation": request.operation or _implied_operation(point)})
    operation = point["operation"]
    if operation == SPARSE:
        point = merged(point, {"scales": ""})
    elif operation != GROUPED:
        point = _with_scales(point, operation)
    for name, value in request.arguments.items():
        if name not in COLUMNS[operation] and value != _NEUTRAL.get(name, False):
            raise NoKernel(f"{operation} does not take --{name}")
    return operation, point


def merged(first: Point, second: Point) -> Point:
    return first | {name: _both(name, first.get(name), value) for name, value in second.items()}


def _both(name: str, first: Any, second: Any) -> Any:
    if isinstance(first, Tensor):
        return Tensor(*(_both(name, *parts) for parts in zip(first, second, strict=True)))
    if second is None or (second == ANY and first is not None):
        return first
    if admits(first, second):
        return second
    if admits(second, first):
        return first
    raise NoKernel(f"{name} is asked to be both {first} and {second}")


def _implied_operation(point: Point) -> str:
    if "operation" in point:
        return str(point["operation"])
    if point.keys() & GROUPING or point.get("gemm_kind") == "grouped":
        return GROUPED
    if point.get("gemm_kind") == SPARSE:
        return SPARSE
    return _operation_for(point.get("scales", F32_SCALES if point.keys() & BLOCK else ""))


def _operation_for(scales: str) -> str:
    return {"": GEMM, F32_SCALES: BLOCKWISE}.get(scales, BLOCK_SCALED)


def _with_scales(point: Point, operation: str) -> Point:
    """Only a group may have any kind of scales. Otherwise the operation says which."""
    scales = point.get("scales", {GEMM: "", BLOCKWISE: F32_SCALES}.get(operation, ANY))
    return merged(point, {"operation": _operation_for(scales), "scales": scales})


def _read_test_list(options: Options) -> list[_Space]:
    """A row's own values take the place of the flags'."""
    if options.patterns:
        raise Error("a test list names its own kernels; drop --kernels, or use --ignore-kernels")
    titles, tables = list_files.read_tables(options.testlist_file, _is_header)
    for line, cells in titles:
        is_test = any(map(str.isdigit, cells)) and line.text.split() != cells and all(cells)
        if cells and (is_test or not tables):
            found = ",".join(cells)[:80]
            raise Error(f"{line.where}: expected a header such as kernel,m,n,k; got '{found}'")
    spaces = []
    for header, rows in tables:
        if rows := [row for row in rows if row.cells]:
            with list_files.located(header.line.where):
                columns = _columns(header.cells)
            spaces += [_space(row, columns, options) for row in rows]
    if not spaces:
        raise Error(f"{header.line.where}: the test list has a header and no rows")
    return spaces


def _space(row: list_files.Row, columns: list[str], options: Options) -> _Space:
    with list_files.located(row.line.where):
        if any(row.cells[len(columns) :]):
            raise Error(f"the row has {len(row.cells)} cells, and the header {len(columns)}")
        texts = {column: cell for column, cell in zip(columns, row.cells, strict=False) if cell}
        sweep = dict(options.sweep)
        for name in texts.keys() & ARGUMENTS.keys():
            with list_files.located(name):
                text = list_files.one_value(texts[name], is_real=name in ("alpha", "beta"))
                sweep[name] = parse_argument(name, text, options.seed)
    return _Space([texts.get("kernel", "")], sweep, row.line.where)


def _key(cell: str) -> str:
    return normal(list_files.column_name(cell))


def _is_header(row: list_files.Row, is_due: bool) -> bool:
    """The first may have any number of other columns, unless it reads as a sentence."""
    keys = [_key(cell) for cell in row.cells if cell]
    known = [key in ARGUMENT_NAMED or key in (*_NAME_COLUMNS, *_RESULT_COLUMNS) for key in keys]
    is_sentence = row.line.text.split() == row.cells and not any(known[:1])
    return 2 * sum(known) > len(known) or (is_due and any(known) and not is_sentence)


def _columns(header: list[str]) -> list[str]:
    """Each column's argument, or "kernel", or "" if it is not read."""
    keys = list(map(_key, header))
    names = [index for index, key in enumerate(keys) if key in _NAME_COLUMNS]
    kernel = names[0] if names else None if keys[0] in ARGUMENT_NAMED else 0
    columns = []
    for index, key in enumerate(keys):
        column = "kernel" if index == kernel else ARGUMENT_NAMED.get(key, "")
        if column and column in columns:
            raise Error(f"two columns give {column}")
        if key and not column and key not in _RESULT_COLUMNS:
            warn(f"the column '{header[index]}' is not read{suggestion(key, ARGUMENTS)}")
        columns.append(column)
    return columns
