"""A traced function as a forward program that saves values, and a backward one that reads them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmc.dialect.rules.graph import ARGUMENT, Node, ancestors, depth_first
from gemmc.frontend.autodiff.ragged import ragged_values
from gemmc.frontend.autodiff.reverse import ReversePass, varying_values
from gemmc.frontend.autodiff.saving import choose_saved
from gemmc.frontend.autodiff.symmetric import still_vouched_for
from gemmc.frontend.autodiff.tape import Cotangent, Size, Supplied, Tape, Zeros, number_of, taping
from gemmc.frontend.errors import GradientSite, in_gradient
from gemmc.frontend.specialize.shape_inference import Shape, infer_shapes
from gemmc.frontend.tracing.graph import Graph
from gemmc.frontend.tracing.promotion import is_float

# Takes a program's arguments by position, with None for one that it does not read.
Run = Callable[[Sequence[Any]], Sequence[Any]]
# Takes a program, and whether it is a backward one.
Prepare = Callable[[Graph, bool], Run]


class _Backward(NamedTuple):
    """The program for one set of cotangents, if it needs one, and what else it takes and gives.

    `computed` has the argument whose gradient each result is. Each of the other gradients is
    `passed` on: it is a cotangent as it is, or zero.
    """

    run: Run | None
    supplied: list[Supplied]
    computed: list[int]
    passed: dict[int, Supplied]


class Derivative:
    """For `count` arguments with arrays of these `shapes`, and gradients at `needed` positions.

    Sizes steer only what broadcasts and what is saved, so most give the same programs. A size may
    be a framework's symbol.
    """

    def __init__(
        self,
        graph: Graph,
        shapes: Mapping[int, Shape],
        needed: Collection[int],
        count: int,
        prepare: Prepare,
    ) -> None:
        self._graph, self._count, self._prepare = graph, count, prepare
        self._shapes = infer_shapes(graph, shapes)
        self._varying = varying_values(graph.nodes, needed)
        self._ragged = ragged_values(graph, self._shapes)
        self.differentiable = [
            result in self._varying and is_float(graph.nodes[result].dtype)
            for result in graph.results
        ]
        every = tuple(at for at, flag in enumerate(self.differentiable) if flag)
        with taping(graph.nodes, graph.sites, self._shapes, self._varying) as tape:
            gradients = self._reverse(tape, every)
            saved = choose_saved(tape, graph, list(gradients.values()), self._ragged)
        self._tape, self._saved = tape, saved
        results = [*graph.results, *(number for number in saved if number not in graph.results)]
        vouched = still_vouched_for(graph, tape.nodes, saved)
        self._forward = prepare(_program(tape, results, {}, vouched), False)
        read = (tape.nodes[number] for number in _read_by(tape, gradients.values(), saved))
        positions = {int(node.detail) for node in read if node.op == ARGUMENT}
        self._kept = sorted(position for position in positions if position >= 0)
        self._saved_results = list(map(results.index, saved))
        self._backward = {every: self._backward_of(tape, gradients, every)}

    def forward(self, values: Sequence[Any]) -> tuple[Sequence[Any], list[Any]]:
        """The function's results, and the arguments and other values that `backward` needs."""
        results = self._forward(values)
        saved = [values[at] for at in self._kept] + [results[at] for at in self._saved_results]
        return results[: len(self._graph.results)], saved

    def backward(
        self, saved: Sequence[Any], cotangents: Sequence[Any], zeros: Callable[[Shape, str], Any]
    ) -> dict[int, Any]:
        """The gradient at each position that the cotangents reach. None is no cotangent."""
        pairs = enumerate(zip(cotangents, self.differentiable, strict=True))
        given = tuple(at for at, (cotangent, counts) in pairs if counts and cotangent is not None)
        if given not in self._backward:
            # Its nodes are found again on the same tape, and with them the saved ones.
            first = self._tape
            with taping(first.nodes, first.sites, first.shapes(), first.varying) as tape:
                tape.supplied.update(first.supplied)
                self._backward[given] = self._backward_of(tape, self._reverse(tape, given), given)
        run, supplied, computed, passed = self._backward[given]

        def made(what: Supplied) -> Any:
            if isinstance(what, Cotangent):
                return cotangents[what.result]
            return what.number if isinstance(what, Size) else zeros(*what)

        gradients = {position: made(what) for position, what in passed.items()}
        if run is not None:
            kept = dict(zip(self._kept, saved, strict=False))
            arguments = [*map(kept.get, range(self._count)), *saved[len(kept) :]]
            with in_gradient():
                results = run([*arguments, *map(made, supplied)])
            gradients.update(zip(computed, results, strict=True))
        return gradients

    def _reverse(self, tape: Tape, given: Sequence[int]) -> dict[int, int]:
        seeds = [
            (result, tape.supply(Cotangent(at), tape.nodes[result].dtype, self._shapes[result]))
            for at, result in enumerate(self._graph.results)
            if at in given
        ]
        gradients = ReversePass(tape, self._ragged).run(seeds)
        return {position: number_of(gradient) for position, gradient in sorted(gradients.items())}

    def _backward_of(
        self, tape: Tape, gradients: dict[int, int], given: Sequence[int]
    ) -> _Backward:
        passed = {at: tape.supplied[n] for at, n in gradients.items() if n in tape.supplied}
        computed = {at: number for at, number in gradients.items() if at not in passed}
        for number in ancestors(tape.nodes, [self._graph.results[at] for at in given]):
            node = tape.nodes[number]
            if node.op == ARGUMENT and number in self._varying and node.detail not in gradients:
                passed[int(node.detail)] = Zeros(self._shapes[number], node.dtype)
        if not computed:
            return _Backward(None, [], [], passed)
        supplied = [n for n in _read_by(tape, computed.values(), self._saved) if n in tape.supplied]
        positions = {n: at for at, n in enumerate([*self._saved, *supplied], self._count)}
        program = _program(tape, list(computed.values()), positions)
        sites = tuple(site and GradientSite(*site) for site in program.sites)
        run = self._prepare(replace(program, sites=sites), True)
        return _Backward(run, [tape.supplied[n] for n in supplied], list(computed), passed)


def _read_by(tape: Tape, results: Collection[int], inputs: Collection[int]) -> list[int]:
    """The results, and all that they are made from back to the inputs."""
    return sorted(depth_first([*results], lambda n: () if n in inputs else tape.nodes[n].operands))


def _program(
    tape: Tape, results: Sequence[int], positions: Mapping[int, int], vouched: Collection[int] = ()
) -> Graph:
    """Part of a tape, in which some nodes are the arguments at these `positions`.

    Only the products that are `vouched` for may still mirror whatever follows them.
    """
    numbers = {old: new for new, old in enumerate(_read_by(tape, results, positions))}

    def renumbered(number: int) -> Node:
        node = tape.nodes[number]
        if number in positions:
            return Node(ARGUMENT, node.dtype, node.ndim, detail=positions[number])
        options = node.options if number in vouched else node.options.for_sums_alone()
        return node._replace(operands=tuple(numbers[x] for x in node.operands), options=options)

    sites = tuple(tape.sites[number] for number in numbers)
    return Graph(tuple(map(renumbered, numbers)), tuple(numbers[n] for n in results), True, sites)
