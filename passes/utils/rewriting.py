"""Cloning, moving and erasing ops: what the bindings lack for rewriting passes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlir import ir
from mlir.dialects import scf

from gemmc.dialect.ir import scf_builder
from gemmc.dialect.ir.definition import Op, Value
from gemmc.dialect.ir.index_builder import Int
from gemmc.dialect.ir.scf_builder import terminator_of, values_read, walk
from gemmc.dialect.rules.graph import depth_first


class Cloner:
    """Copies ops to the insertion point, with their operands replaced through `mapping`.

    An operand that an op of the block `scope` defines is copied too, when it is first needed.
    """

    def __init__(self, mapping: Mapping[Value, Value], scope: ir.Block | None = None) -> None:
        self.mapping = dict(mapping)
        self._scope = scope

    @staticmethod
    def at(loop: Any, index: Int) -> Cloner:
        """Copies ops of a loop's body as they are in that iteration."""
        return Cloner({loop.induction_variable: index.value}, loop.body)

    def value(self, value: Value) -> Value:
        owner = value.owner
        if self._scope is not None and value not in self.mapping and is_in(owner, self._scope):
            self.clone(owner)
        return self.mapping.get(value, value)

    def clone(self, op: Any) -> Any:
        operands = [self.value(operand) for operand in op.operands]
        for nested in walk(op):
            for operand in nested.operands:
                self.value(operand)
        copy = op.operation.clone(ip=ir.InsertionPoint.current)
        for index, operand in enumerate(operands):
            copy.operands[index] = operand
        for nested in walk(copy):
            for index, operand in enumerate(nested.operands):
                nested.operands[index] = self.mapping.get(operand, operand)
        self.mapping.update(zip(op.results, copy.results, strict=True))
        return copy


def is_in(owner: Any, block: ir.Block) -> bool:
    """Whether a value's owner is one of the block's own ops."""
    return not isinstance(owner, ir.Block) and owner.operation.block == block


def defining_ops(values: list[Value], block: ir.Block) -> set[Any]:
    """The ops of `block` that `values` are computed from."""

    def makers(operands: Iterable[Value]) -> list[Any]:
        return [value.owner for value in operands if is_in(value.owner, block)]

    return set(depth_first(makers(values), lambda op: makers(op.operands)))


def recreate(op: Any, operands: Sequence[Value], types: Sequence[ir.Type]) -> list[Value]:
    """The results of an op like `op`, on other operands and types."""
    attributes = {name: op.attributes[name] for name in op.attributes}
    name = op.operation.name
    return list(
        ir.Operation.create(name, list(types), list(operands), attributes, loc=op.location).results
    )


def move_here(ops: Iterable[Any]) -> None:
    for op in list(ops):
        ir.InsertionPoint.current.insert(op.operation.detach_from_parent())


def sort_by_operands(body: ir.Block) -> None:
    """Puts each op of a problem after those that it reads."""
    *ops, terminator = body

    def operands_of(value: Value) -> list[Value]:
        return [] if isinstance(value.owner, ir.Block) else list(value.owner.operands)

    ordered = depth_first([x for op in ops for x in op.results], operands_of)
    with ir.InsertionPoint(terminator):
        move_here(x.owner for x in ordered if not isinstance(x.owner, ir.Block))


def replace(op: Any, values: Sequence[Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def replace_other_uses(old: Value, new: Value) -> None:
    """Replaces `old` in all but the op that computes `new`."""
    for use in list(old.uses):
        if use.owner != new.owner:
            use.owner.operands[use.operand_number] = new


def ancestor_in(op: Any, block: ir.Block) -> Any:
    """The op of `block` that is `op`, or holds it."""
    while op.operation.block != block:
        op = op.operation.parent.opview
    return op


def is_pure(op: ir.OpView) -> bool:
    return op.pure if isinstance(op, Op) else op.operation.name.startswith(("arith.", "math."))


def erase_unused(root: ir.OpView) -> None:
    """Erases unused pure ops. Upstream's passes leave ours, as IRDL has no traits to say so."""
    for op in reversed(walk(root)):
        if is_pure(op) and not any(any(True for _ in result.uses) for result in op.results):
            op.erase()


def carry_more(loop: Any, initial: Sequence[Value]) -> Any:
    """Replaces an `scf.for` by one that also carries `initial`, and yields those unchanged."""
    count = len(loop.results)
    wider = _empty_twin(loop, [*loop.initArgs, *initial])
    for old, new in zip(loop.body.arguments, wider.body.arguments, strict=False):
        old.replace_all_uses_with(new)
    *ops, terminator = loop.body
    with ir.InsertionPoint(wider.body):
        move_here(ops)
        scf.YieldOp([*terminator.operands, *list(wider.inner_iter_args)[count:]])
    replace(loop, list(wider.results)[:count])
    return wider


def carry_nothing(loop: Any) -> None:
    """Replaces an `scf.for` whose results are unused by one that keeps to its initial values."""
    bare = _empty_twin(loop, [])
    for old, new in zip(
        loop.body.arguments, [bare.induction_variable, *loop.initArgs], strict=True
    ):
        old.replace_all_uses_with(new)
    with ir.InsertionPoint(bare.body):
        move_here(list(loop.body)[:-1])
        scf.YieldOp([])
    loop.erase()


def _empty_twin(loop: Any, initial: list[Value]) -> Any:
    """A loop ahead of this one, with its bounds and attributes, that carries `initial`."""
    with ir.InsertionPoint(loop):
        twin = scf.ForOp(loop.lowerBound, loop.upperBound, loop.step, initial)
    _copy_attributes(loop, twin)
    return twin


def _copy_attributes(source: Any, op: Any) -> None:
    for name in source.attributes:
        op.attributes[name] = source.attributes[name]


def rotate(loop: Any, ops: Sequence[Any], before: Any) -> None:
    """Runs `ops` an iteration early: once ahead of the loop, then `before` one of its other ops."""

    def run_for(index: Int) -> list[Value]:
        cloner = Cloner.at(loop, index)
        return [result for op in ops for result in cloner.clone(op).results]

    with ir.InsertionPoint(loop):
        first = run_for(Int(loop.lowerBound))
    loop = carry_more(loop, first)
    with ir.InsertionPoint(before):
        following = run_for(Int(loop.induction_variable) + Int(loop.step))
    terminator = terminator_of(loop.body)
    results = [result for op in ops for result in op.results]
    start = len(terminator.operands) - len(results)
    for index, (result, value) in enumerate(zip(results, following, strict=True), start):
        terminator.operands[index] = value
        result.replace_all_uses_with(loop.inner_iter_args[index])
    for op in ops:
        op.erase()


def skew(loop: Any, first: Any, kept: tuple[type, ...]) -> Any:
    """Makes a loop of step 1 go round just ahead of the op `first`, and gives the new loop.

    The ops ahead of that run once more before the loop, and the others once more after it. Ops
    of the `kept` kinds have their results carried round, and other values are computed again, so
    their ops must be pure.
    """
    *ops, terminator = loop.body
    cut, start, stop = ops.index(first), Int(loop.lowerBound), Int(loop.upperBound)
    read_later = {value for op in (*ops[cut:], terminator) for value in values_read(op)}
    crossing = [x for op in ops[:cut] for x in op.results if x in read_later]
    sources = defining_ops(crossing, loop.body)
    slow: list[Any] = [op for op in ops[:cut] if op in sources and isinstance(op, kept)]
    arguments, initial = list(loop.inner_iter_args), list(loop.initArgs)
    carried = [*arguments, *(result for op in slow for result in op.results)]

    def begin(index: Int, values: list[Value]) -> list[Value]:
        cloner = Cloner.at(loop, index)
        cloner.mapping.update(zip(arguments, values, strict=True))
        for op in ops[:cut]:
            cloner.clone(op)
        return list(map(cloner.value, carried))

    def finish(index: Int, values: list[Value]) -> list[Value]:
        cloner = Cloner.at(loop, index)
        cloner.mapping.update(zip(carried, values, strict=True))
        for value in crossing:
            cloner.value(value)
        for op in ops[cut:]:
            cloner.clone(op)
        return list(map(cloner.value, terminator.operands))

    with ir.InsertionPoint(loop):
        guard = scf.IfOp(start < stop, [value.type for value in initial], has_else=True)
    with ir.InsertionPoint(guard.then_block):
        begun = begin(start, initial)
        skewed = scf_builder.loop(
            start + 1, stop, Int(1), begun, lambda i, x: begin(i, finish(i - 1, x))
        )
        scf.YieldOp(finish(stop - 1, list(skewed.results)))
    with ir.InsertionPoint(guard.else_block):
        scf.YieldOp(initial)
    _copy_attributes(loop, skewed)
    replace(loop, list(guard.results))
    return skewed
