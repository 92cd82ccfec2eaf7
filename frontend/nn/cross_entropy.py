"""A model's last layer and its loss as one op, which holds the logits of only some rows at a time.

A chunk's logits turn into their own gradient in place, and that into the inputs' at once. So a sum
or a mean has its gradients when the forward pass ends, and takes the three products that it would
with all logits stored. Where the rows' weights come later, the backward pass multiplies again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.function import jit
from gemmc.frontend.tracing.arithmetic import float_op
from gemmc.frontend.tracing.functions import iota, where
from gemmc.frontend.tracing.graph import Value
from gemmc.frontend.tracing.shape_functions import logsumexp, take_along_axis
from gemmc.frontend.tracing.trace import without_product
from gemmc.frontend.tracing.tracer import apply
from gemmc.runtime.arrays.torch_arrays import refuse_second_derivative
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import is_intercepted, records_gradient

_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_REDUCTIONS = ("mean", "sum", "none")
# Each chunk reads the weight twice and adds to its gradient, which few rows would not repay.
_MOST_CHUNKS, _LEAST_ROWS, _TILE_ROWS = 5, 512, 128
_ROW_ALIGNMENT = 8


def linear_cross_entropy(
    x: Any, w: Any, labels: Any, bias: Any = None, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    """`cross_entropy(linear(x, w, bias).float(), labels)`, for `[..., K]`, `[N, K]` and `[...]`."""
    _check(x, w, labels, bias, ignore_index, reduction)
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x, w = (each.to(torch.get_autocast_dtype(x.device.type)) for each in (x, w))
    if x.dtype != w.dtype:
        raise error_here(f"x is {x.dtype} and w is {w.dtype}; cast one, or call under autocast")
    rows, counts = x.flatten(0, -2) if x.ndim > 1 else x[None], labels != ignore_index
    classes = torch.where(counts, labels, 0).reshape(-1, 1)
    needed = [records_gradient(each) for each in (x, w, bias)]
    count = counts.sum()
    divisor = count.clamp(min=1) if reduction == "mean" else 1

    # In f16 a gradient would underflow unless it waited for the scale of the loss.
    if any(needed) and reduction != "none" and x.dtype != torch.float16:
        weights = counts.reshape(-1, 1).to(_loss_type(x)) / divisor
        total = _total(rows, w, bias, classes, weights, needed)[0]
    else:
        losses = torch.where(counts, _losses(rows, w, bias, classes).reshape(labels.shape), 0)
        if reduction == "none":
            return losses
        total = losses.sum() / divisor
    return torch.where(count > 0, total, torch.nan) if reduction == "mean" else total


def _check(x: Any, w: Any, labels: Any, bias: Any, ignore_index: object, reduction: object) -> None:
    given = {"x": x, "w": w, "labels": labels, **({} if bias is None else {"bias": bias})}
    for name, tensor in given.items():
        if not isinstance(tensor, torch.Tensor):
            raise error_here(f"{name} must be a PyTorch tensor, found {type(tensor).__name__}")
        if tensor.device != x.device:
            raise error_here(f"{name} is on {tensor.device}, but x is on {x.device}")
        if name != "labels" and tensor.dtype not in _TYPES:
            raise error_here(f"{name} must be of bf16, f16, f32 or f64, found {tensor.dtype}")
    if w.ndim != 2 or x.shape[-1:] != w.shape[1:]:
        raise error_here(
            f"x and w must be [..., K] and [N, K], found {[*x.shape]} and {[*w.shape]}"
        )
    if labels.dtype not in (torch.int32, torch.int64) or labels.shape != x.shape[:-1]:
        raise error_here(
            f"labels must be i32 or i64 of shape {[*x.shape[:-1]]}, a class for each row of x; "
            f"found {labels.dtype} of shape {[*labels.shape]}"
        )
    if bias is not None and bias.shape != w.shape[:1]:
        raise error_here(f"bias must have shape {[*w.shape[:1]]}, found {[*bias.shape]}")
    if not isinstance(ignore_index, int):
        raise error_here(f"ignore_index must be an integer, found {ignore_index!r}")
    if reduction not in _REDUCTIONS:
        raise error_here(f'reduction is "mean", "sum" or "none", found {reduction!r}')


def _checked_classes(classes: Any, count: int) -> Any:
    """As i32. A GPU stops with an assertion, as in PyTorch, since to ask it is to wait for it."""
    problem = f"a label is neither ignore_index nor a class from 0 to {count - 1}"
    are_valid = ((classes >= 0) & (classes < count)).all()
    if classes.is_cuda:
        torch._assert_async(are_valid, problem)
    elif not are_valid:
        raise Error(problem)
    return classes.int()


def _loss_type(x: Any) -> Any:
    return torch.promote_types(x.dtype, torch.float32)


def _logits(x: Any, w: Any, bias: Any) -> tuple[Any, Any]:
    """With their normaliser. That is of the rounded logits, so their probabilities sum to 1."""
    logits = (x @ w.T if bias is None else x @ w.T + bias).astype(x.dtype)
    return logits, logsumexp(logits, -1, keepdims=True)


def _probability(logarithm: Value) -> Value:
    """The exact `exp` would bound the sweep. This one's error grows only as its result vanishes."""
    return float_op("math.exp", logarithm, flags="afn" if logarithm.dtype == "f32" else "")


@jit
def cross_entropy(x: Any, w: Any, bias: Any, classes: Any) -> Any:
    logits, normaliser = _logits(x, w, bias)
    return normaliser - take_along_axis(logits, classes)


@jit
def cross_entropy_logits(x: Any, w: Any, bias: Any) -> Any:
    return _logits(x, w, bias)


@jit
@without_product
def cross_entropy_scale(gradient: Any, scale: Any) -> Any:
    """PyTorch's own product of two types is several times slower, and rounds the scale first."""
    return (gradient * scale).astype(gradient.dtype)


@jit
@without_product
def cross_entropy_backward(
    logits: Any, normaliser: Any, classes: Any, weights: Any, x: Any, w: Any, dw: Any, sums: bool
) -> Any:
    """The logits' gradient; x's given `w`; w's given `x`, on top of any `dw`; the bias's `sums`."""
    p = apply("exp", _probability, logits - normaliser)
    wide = where(iota(logits, -1) == classes, p - 1, p) * weights
    d = wide.astype(logits.dtype)
    results = [d] if w is None else [d, (d @ w).astype(d.dtype)]
    if x is not None:
        results.append((d.T @ x if dw is None else d.T @ x + dw).astype(d.dtype))
    return [*results, wide.sum(0)] if sums else results


def _chunks(rows: int) -> list[slice]:
    size = -(-rows // min(max(rows // _LEAST_ROWS, 2), _MOST_CHUNKS))
    size += -size % _TILE_ROWS if size > _TILE_ROWS else 0
    return [slice(start, start + size) for start in range(0, rows, max(size, 1))]


def _empty_results(x: Any, w: Any, bias: Any, needed: Sequence[bool]) -> list[Any]:
    """A gradient that is not needed has no elements."""
    pairs = zip((x, w, bias), needed, strict=True)
    return [each.new_empty(each.shape) if flag else x.new_empty(0) for each, flag in pairs]


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "gemmc::cross_entropy_total",
    mutates_args=(),
    schema="(Tensor x, Tensor w, Tensor? bias, Tensor classes, Tensor weights, bool[] needed) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
)
def _total(x: Any, w: Any, bias: Any, classes: Any, weights: Any, needed: Sequence[bool]) -> Any:
    """The weighted sum of the rows' losses, and its gradients for x, w and the bias."""
    classes = _checked_classes(classes, len(w))
    if not (chunks := _chunks(len(x))):
        return tuple(each.zero_() for each in _fake_total(x, w, bias, classes, weights, needed))
    needs_x, needs_w, needs_bias = needed
    dx, dw, dbias = _empty_results(x, w, bias, needed)
    picked, normaliser = x.new_empty(len(x), 1), weights.new_empty(len(x), 1)
    column_sums = weights.new_empty(len(chunks), len(dbias))
    buffer = x.new_empty(chunks[0].stop, len(w) + -len(w) % _ROW_ALIGNMENT)
    for rows, sums in zip(chunks, column_sums, strict=True):
        logits = buffer[: len(x[rows]), : len(w)]
        cross_entropy_logits(x[rows], w, bias, out=(logits, normaliser[rows]))
        torch.gather(logits, 1, classes[rows].long(), out=picked[rows])
        cross_entropy_backward(
            *(logits, normaliser[rows], classes[rows], weights[rows]),
            x=x[rows] if needs_w else None,
            w=w if needs_x else None,
            dw=dw if needs_w and rows.start else None,
            sums=needs_bias,
            out=(logits, *[dx[rows]] * needs_x, *[dw] * needs_w, *[sums] * needs_bias),
        )
    total = torch.where(weights == 0, 0, (normaliser - picked) * weights).sum()
    return total, dx, dw, dbias.copy_(column_sums.sum(0))


def _fake_total(x: Any, w: Any, bias: Any, _: Any, weights: Any, needed: Sequence[bool]) -> Any:
    return weights.new_empty(()), *_empty_results(x, w, bias, needed)


def _save_gradients(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    # The inputs are kept so that a change to one is an error, as for any other layer.
    ctx.save_for_backward(*output[1:], *inputs[:2])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, scale: Any, *_: Any) -> tuple[Any, ...]:
    refuse_second_derivative()
    pairs = zip(ctx.saved_tensors[:3], ctx.needs_input_grad[:3], strict=True)
    return *(_scaled(each, scale) if flag else None for each, flag in pairs), None, None, None


def _scaled(gradient: Any, scale: Any) -> Any:
    """In place if it may be, as a copy of the weight's gradient can outweigh a chunk of logits."""
    if is_intercepted():  # A compiler finds that out by itself.
        return gradient * scale
    is_kept = torch._C._autograd._get_current_graph_task_keep_graph()
    return cross_entropy_scale(gradient, scale, out=None if is_kept else gradient)


@torch.library.custom_op(  # type: ignore[untyped-decorator]
    "gemmc::cross_entropy_losses",
    mutates_args=(),
    schema="(Tensor x, Tensor w, Tensor? bias, Tensor classes) -> Tensor",
)
def _losses(x: Any, w: Any, bias: Any, classes: Any) -> Any:
    """Each row's loss, for which no logit is stored."""
    return cross_entropy(x, w, bias, _checked_classes(classes, len(w)))


def _fake_losses(x: Any, *_: Any) -> Any:
    return x.new_empty(x.shape[0], 1, dtype=_loss_type(x))


def _save_inputs(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    ctx.save_for_backward(*inputs)


def _multiply_again(ctx: Any, weights: Any) -> tuple[Any, ...]:
    refuse_second_derivative()
    needed = ctx.needs_input_grad[:3]
    _, *gradients = _total(*ctx.saved_tensors, weights.contiguous(), needed)
    return *(each if flag else None for each, flag in zip(gradients, needed, strict=True)), None


def _flops(x: Sequence[int], w: Sequence[int], *others: Any, **_: Any) -> int:
    needs_x, needs_w, _bias = others[3] if others[3:] else (False, False, False)
    return 2 * x[0] * w[0] * w[1] * (1 + needs_x + needs_w)


_total.register_fake(_fake_total)
_total.register_autograd(_scale_gradients, setup_context=_save_gradients)
_losses.register_fake(_fake_losses)
_losses.register_autograd(_multiply_again, setup_context=_save_inputs)
register_flop_formula([torch.ops.gemmc.cross_entropy_total, torch.ops.gemmc.cross_entropy_losses])(
    _flops
)
