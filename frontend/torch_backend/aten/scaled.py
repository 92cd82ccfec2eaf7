"""ATen's products of scaled operands, in each order in which they take their scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Node
from torch.nn.functional import ScalingType, SwizzleType

from gemmc.dialect.hardware.layouts import BRICK_BYTES, WORD_BYTES
from gemmc.frontend.torch_backend.aten import nodes
from gemmc.frontend.torch_backend.aten.nodes import Refusal, Rule, example, type_name
from gemmc.frontend.tracing.matmul_functions import matmul, per_group, scale, unpack
from gemmc.runtime.dtypes import DTYPES

Block = tuple[int, int | None]

_SIZE = 128
# The MX formats and NVFP4, by the type of their scales.
_SWIZZLED_SIZES = {"e8m0": 32, "e4m3": 16}
_SWIZZLED_RECIPES = {ScalingType.BlockWise1x32: "e8m0", ScalingType.BlockWise1x16: "e4m3"}
_BLOCKS: dict[Any, Block] = {
    ScalingType.RowWise: (1, None),
    ScalingType.BlockWise1x128: (1, _SIZE),
    ScalingType.BlockWise128x128: (_SIZE, _SIZE),
}


class _Side(NamedTuple):
    """An operand with K last, and the lone numbers that scale it too."""

    operand: Rule
    numbers: Sequence[Node] = ()


def by_shapes(node: Node, arguments: dict[str, Any]) -> Rule:
    """`_scaled_mm`, whose scales lie as their operand does. Their shape shows their blocks."""
    if arguments["scale_result"] is not None:
        raise Refusal("what scale_result does differs between PyTorch's versions")

    def side(x: Node, scales: Node, is_right: bool) -> _Side:
        if type_name(scales) in _SWIZZLED_SIZES:
            return _Side(_swizzled(x, scales, is_right))
        _check_f32(x, scales)
        if _is_number(scales):
            return _Side(_rows(x, is_right), [scales])
        found = example(scales).shape[:: -1 if is_right else 1]
        for block in _BLOCKS.values():
            if nodes.same_shape(found, _counts(x, block, is_right)):
                return _Side(_in_blocks(x, _rows(scales, is_right), block, is_right))
        raise _no_blocks(x, scales)

    lhs, rhs = node.args[:2]
    return _product(
        side(lhs, arguments["scale_a"], False), side(rhs, arguments["scale_b"], True), arguments
    )


def by_recipes(node: Node, arguments: dict[str, Any]) -> Rule:
    """`F.scaled_mm`, which names each level of scales."""
    _check_contraction(arguments)

    def side(x: Node, name: str) -> _Side:
        levels = [*zip(arguments[f"scale_{name}"], _recipes(arguments, name), strict=True)]
        numbers = [scales for scales, recipe in levels if recipe == ScalingType.TensorWise]
        arrays = [level for level in levels if level[1] != ScalingType.TensorWise]
        if arrays[1:] or not all(_is_number(n) and type_name(n) == "f32" for n in numbers):
            raise Refusal("its scales are more than one array and some numbers")
        if not arrays:
            _check_f32(x, *numbers)
            return _Side(_rows(x, name == "b"), numbers)
        is_swizzled = SwizzleType.SWIZZLE_32_4_4.value in arguments[f"swizzle_{name}"]
        return _Side(_by_recipe(x, *arrays[0], is_swizzled, name == "b"), numbers)

    return _product(side(node.args[0], "a"), side(node.args[1], "b"), arguments)


def grouped(node: Node, arguments: dict[str, Any]) -> Rule:
    """`_scaled_grouped_mm`, with a scale for each row and each column of each group's product."""
    (lhs, rhs), ends = node.args[:2], arguments["offs"]
    given = [arguments["scale_a"], arguments["scale_b"]]
    if "recipe_a" in arguments:
        _check_contraction(arguments)
        if any(_recipes(arguments, name) != [ScalingType.RowWise] for name in "ab"):
            raise Refusal("kernels take its scales only for whole rows")
        given = [scales for (scales,) in given]
    of_rows, of_columns = given
    _check_f32(lhs, *given)
    ranks = example(lhs).ndim, example(rhs).ndim
    if ranks == (3, 2) or arguments["bias"] is not None or arguments.get("scale_result"):
        raise Refusal("it has a bias or a scale_result, or groups N; kernels group M or K")
    if [example(scales).ndim + 1 for scales in given] != [*ranks]:
        raise _no_blocks(lhs, of_rows)
    count = example(node).shape[0]
    if ranks == (2, 2) and not isinstance(count, int):
        raise Refusal("the order of its scales depends on the number of groups, which is symbolic")

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        groups, rows, columns = ends and traced(ends), traced(of_rows), traced(of_columns)
        y = matmul(traced(lhs), traced(rhs), ends=groups, fast_accum=arguments["use_fast_accum"])
        if ranks == (2, 2):
            rows, columns = rows.reshape(count, -1), columns.reshape(count, -1)
        columns = per_group(columns, groups) if ranks == (2, 3) else columns[:, None]
        return y * rows[..., None] * columns

    return evaluate


def _product(left: _Side, right: _Side, arguments: dict[str, Any]) -> Rule:
    def evaluate(traced: Callable[[Node], Any]) -> Any:
        a, b = left.operand(traced), right.operand(traced).T
        result = matmul(a, b, fast_accum=arguments["use_fast_accum"])
        for number in (*left.numbers, *right.numbers):
            result = result * traced(number)
        return result if arguments["bias"] is None else result + traced(arguments["bias"])

    return evaluate


def _by_recipe(x: Node, scales: Node, recipe: Any, is_swizzled: bool, is_right: bool) -> Rule:
    if is_swizzled and _SWIZZLED_RECIPES.get(recipe) == type_name(scales):
        return _swizzled(x, scales, is_right)
    if is_swizzled or recipe not in _BLOCKS:
        raise Refusal(f"its {type_name(scales)} scales for {recipe.name} are in no known order")
    _check_f32(x, scales)
    block, found = _BLOCKS[recipe], example(scales).shape
    rows, depth = _counts(x, block, is_right)
    if block[0] == _SIZE:
        # These have K first on either side, padded to a multiple of 4.
        if isinstance(depth, int) and nodes.same_shape(found, (depth + -depth % 4, rows)):
            stop = depth if depth % 4 else None
            return _in_blocks(x, lambda traced: traced(scales)[:stop].T, block, is_right)
    elif nodes.same_shape(found, (rows, depth)):
        return _in_blocks(x, _rows(scales, False), block, is_right)
    elif block[1] is None and nodes.same_shape(found, (depth, rows)):
        return _in_blocks(x, _rows(scales, True), block, is_right)
    elif block[1] is None and nodes.same_shape(found, (rows,)):
        return _in_blocks(x, lambda traced: traced(scales)[:, None], block, is_right)
    raise _no_blocks(x, scales)


def _rows(x: Node, is_right: bool) -> Rule:
    return lambda traced: traced(x).T if is_right else traced(x)


def _in_blocks(x: Node, scales: Rule, block: Block, is_right: bool) -> Rule:
    return lambda traced: scale(_rows(x, is_right)(traced), scales(traced), block)


def _swizzled(x: Node, scales: Node, is_right: bool) -> Rule:
    length, size = example(x).shape[not is_right], _SWIZZLED_SIZES[type_name(scales)]
    if not isinstance(length, int) or not length:
        raise Refusal("the order of its scales depends on K, which is symbolic or 0")
    bricks = -(-length * DTYPES[type_name(x)].per_byte // (size * WORD_BYTES))

    def evaluate(traced: Callable[[Node], Any]) -> Any:
        rows = _rows(x, is_right)(traced)
        values = unpack(rows, "e2m1") if type_name(x) == "e2m1" else rows
        stored = traced(scales).reshape(-1, bricks * BRICK_BYTES)
        return scale(values, stored, (1, size), swizzled=True)

    return evaluate


def _counts(x: Node, block: Block, is_right: bool) -> list[Any]:
    """How many blocks an operand has across K, and along it."""
    shape = example(x).shape[:: -1 if is_right else 1]
    return [(n + size - 1) // size if size else 1 for n, size in zip(shape, block, strict=True)]


def _recipes(arguments: dict[str, Any], name: str) -> list[Any]:
    return [*map(ScalingType, arguments[f"recipe_{name}"])]


def _is_number(scales: Node) -> bool:
    shape = example(scales).shape
    return len(shape) <= 2 and all(nodes.equal(extent, 1) for extent in shape)


def _check_f32(x: Node, *scales: Node) -> None:
    for each in scales:
        if type_name(x) == "e2m1" or type_name(each) != "f32":
            raise Refusal(f"it has {type_name(each)} scales on {type_name(x)}")


def _check_contraction(arguments: dict[str, Any]) -> None:
    if arguments["contraction_dim"]:
        raise Refusal("it has a contraction_dim")


def _no_blocks(x: Node, scales: Node) -> Refusal:
    found, shape = (list(example(each).shape) for each in (scales, x))
    return Refusal(f"scales of shape {found} are in no known blocks of {shape}")
