"""`gemmc.run`, the primitive that stands for a program in a jaxpr, and its rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from gemmc.frontend.errors import error_here
from gemmc.frontend.jax_backend import custom_call
from gemmc.frontend.jax_backend.batching import batched
from gemmc.frontend.jax_backend.gradients import with_gradient
from gemmc.frontend.jax_backend.placing import placed_alike
from gemmc.frontend.jax_backend.program import Batch, Program
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error

RUN = Primitive("gemmc.run")
RUN.multiple_results = True


def run(program: Program, arrays: Sequence[Any]) -> list[Any]:
    return list(RUN.bind(*placed_alike(arrays), program=program))


def _result_types(*types: Any, program: Program) -> list[Any]:
    # An array that a function closes over has no mesh.
    like = max(types, key=lambda each: not each.sharding.mesh.empty)
    whole = like.sharding.update(spec=PartitionSpec())
    results = []
    for dtype, shape in program.results(types):
        element = DTYPES[dtype].numpy
        if (narrow := jax.dtypes.canonicalize_dtype(element)) != element:
            raise error_here(
                f"JAX would narrow the {element} result; set jax_enable_x64, or cast it with "
                f'.astype("{narrow}")'
            )
        results.append(like.update(shape=shape, dtype=element, weak_type=False, sharding=whole))
    return results


@functools.partial(jax.jit, static_argnames="program")
def _compiled(*arrays: Any, program: Program) -> Any:
    return RUN.bind(*arrays, program=program)


def _run_now(*arrays: Any, program: Program) -> Any:
    with jax.disable_jit(False):
        return _compiled(*arrays, program=program)


def _run_batch(
    arrays: Sequence[Any], axes: Sequence[int | None], *, program: Program
) -> tuple[list[Any], list[int | None]]:
    """The same kernels take the whole batch if the rules allow that, and else each member."""
    mapped = tuple(at for at, axis in enumerate(axes) if axis is not None)
    arrays = [x if a is None else jnp.moveaxis(x, a, 0) for x, a in zip(arrays, axes, strict=True)]
    try:
        graph, has_axis = batched(program.graph, {program.positions[at] for at in mapped})
        whole = replace(program, graph=graph, batch=Batch(program, mapped, has_axis))
        return _run_checked(whole, arrays), [0 if each else None for each in has_axis]
    except Error:
        return _run_members(program, mapped, arrays), [0] * len(program.graph.results)


def _run_checked(program: Program, arrays: Sequence[Any]) -> list[Any]:
    program.check(arrays)
    return run(program, arrays)


def _run_members(program: Program, mapped: Sequence[int], arrays: Sequence[Any]) -> list[Any]:
    def step(member: list[Any]) -> list[Any]:
        return run(program, _replaced(arrays, mapped, member))

    return list(jax.lax.map(step, [arrays[at] for at in mapped]))


def _run_with_tangents(
    arrays: Sequence[Any], tangents: Sequence[Any], *, program: Program
) -> tuple[list[Any], list[Any]]:
    """Only now does the program become a `custom_vjp`, so an inner `vmap` has batched it.

    JAX would batch a `custom_vjp`'s backward pass, and make a weight's gradient for each member.
    """
    moving = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    batch = program.batch if program.batch and not _has_gradient(program, arrays, moving) else None

    def of_moving(*own: Any) -> Any:
        given = _replaced(arrays, moving, own)
        if batch is None:
            return with_gradient(run, program, *given)
        pairs = zip(_run_members(batch.member, batch.mapped, given), batch.has_axis, strict=True)
        return [result if has_axis else result[0] for result, has_axis in pairs]

    results, moved = jax.jvp(of_moving, *([x[at] for at in moving] for x in (arrays, tangents)))
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if x.dtype == jax.dtypes.float0 else x
        for result, x in zip(results, moved, strict=True)
    ]


def _has_gradient(program: Program, arrays: Sequence[Any], moving: Sequence[int]) -> bool:
    """The rules may take a batch in the forward pass, and refuse it in the backward one."""

    def both_passes(given: Sequence[Any]) -> Any:
        def forward(*own: Any) -> list[Any]:
            results = with_gradient(_run_checked, program, *_replaced(given, moving, own))
            return [x for x in results if jnp.issubdtype(x.dtype, jnp.floating)]

        results, backward = jax.vjp(forward, *(given[at] for at in moving))
        return backward(results)

    try:
        jax.eval_shape(both_passes, arrays)
    except Error:
        return False
    return True


def _replaced(arrays: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    return [*(dict(enumerate(arrays)) | dict(zip(places, others, strict=True))).values()]


RUN.def_abstract_eval(_result_types)
RUN.def_impl(_run_now)
ad.primitive_jvps[RUN] = _run_with_tangents
batching.primitive_batchers[RUN] = _run_batch
mlir.register_lowering(RUN, mlir.lower_fun(custom_call.on_the_host), platform="cpu")
mlir.register_lowering(RUN, mlir.lower_fun(custom_call.on_gpus), platform="cuda")
