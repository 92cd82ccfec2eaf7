"""`gemmc.nn.experts`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gemmc.frontend.errors import error_here
from gemmc.frontend.jit.function import jit
from gemmc.frontend.nn.checks import check_bias, check_pairing, described, is_floats
from gemmc.frontend.nn.linear import checked_activations
from gemmc.frontend.nn.routed_rows import combined, dispatched
from gemmc.frontend.nn.routing import route
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.matmul_functions import matmul, per_group
from gemmc.frontend.tracing.shape_functions import split
from gemmc.frontend.tracing.tracer import Tracer
from gemmc.frontend.weights.activations import symmetric_operand
from gemmc.frontend.weights.layer import Activations
from gemmc.runtime.support.eager import records_gradient
from gemmc.runtime.weights import Weight

ACTIVATIONS: dict[str, Callable[[Tracer], Tracer]] = {
    "silu": functions.silu,
    "gelu": functions.gelu,
    "gelu_tanh": partial(functions.gelu, approximate="tanh"),
    "relu": functions.relu,
    "relu2": lambda y: functions.relu(y) * functions.relu(y),
}
_ID_TYPES = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
# The ways in which one stack holds both the gate and the value.
_HALVES, _INTERLEAVED = "halves", "interleaved"


def experts(
    x: Any,
    up: Any,
    down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    activation: str | Callable[..., Any] = "silu",
    up_bias: Any = None,
    down_bias: Any = None,
    interleaved: bool = False,
    quantize: Activations | None = None,
) -> Any:
    """A layer of experts: for each token, the weighted sum of its experts' two-layer networks.

    `x` is `[..., H]`, and the ids and weights are `[..., top]`. An id of no expert adds nothing.
    `down` is `[E, H, I]`. `up` is `[E, I, H]` without a gate; with one, it is a pair of those, or
    `[E, 2 * I, H]` with the gate first or `interleaved`. Each is a tensor or a loaded weight.

    `activation` names a function of the gate, or is one of traced values: of the gate and the
    value, if there are both. With `quantize`, both products take their inputs in 8 bits.
    """
    gate, value = _pair("up", up)
    gate_bias, value_bias = _pair("up_bias", up_bias)
    _check_tokens(x, expert_ids, expert_weights)
    joined = _checked_stacks(x, gate, value, down, interleaved)
    if (value is None) != (value_bias is None) and up_bias is not None:
        raise error_here("up_bias is a pair if up is one, and otherwise one tensor")
    check_bias("up_bias", gate_bias, gate)
    check_bias("up_bias", value_bias, value)
    check_bias("down_bias", down_bias, down)
    # These take no value, so they mean what their names do.
    activation = next((name for name, f in ACTIVATIONS.items() if f is activation), activation)
    is_function = callable(activation) and not isinstance(activation, torch.nn.Module)
    if not is_function and (type(activation) is not str or activation not in ACTIVATIONS):
        raise error_here(
            f"activation is one of {', '.join(ACTIVATIONS)}, or a function of traced values; "
            f"found {activation!r}"
        )
    stacks = gate, value, down, gate_bias, value_bias, down_bias
    _check_devices(x, expert_ids, expert_weights, *stacks)
    network = *stacks, joined, activation, *_quantized_as(quantize)
    for stack in (gate, value, down):
        if isinstance(stack, Weight):
            check_pairing(quantize, stack)

    tokens, top = x.shape[:-1].numel(), expert_ids.shape[-1]
    rows, weights = x.reshape(tokens, x.shape[-1]), expert_weights.reshape(tokens, top)
    routing = route(expert_ids.reshape(tokens, top), down.shape[0])
    if records_gradient(x, weights, *stacks):
        # A scatter's gradient is a gather.
        shares = weights.new_empty(tokens * top).scatter(
            0, routing.place.flatten(), weights.flatten()
        )
        y = combined(_networks(dispatched(rows, routing), shares, routing.ends, *network), routing)
    else:
        y = _layer(rows, weights.reshape(-1), *routing, *network)
    return y.reshape(x.shape)


@jit
def _layer(x: Tracer, weights: Tracer, *others: Any) -> Tracer:
    """Two products and a sweep. The first gathers its rows, and the second weights them."""
    ends, choice, token, place, *network = others
    y = _network(x, token, weights[choice, None], ends, *network)
    total: Tracer = y.astype(x.dtype)[place].sum(1)
    return total.astype(x.dtype)


@jit
def _networks(x: Tracer, weights: Tracer, ends: Tracer, *network: Any) -> Tracer:
    return _network(x, None, weights[:, None], ends, *network).astype(x.dtype)


@jit
def projection(x: Tracer, ends: Tracer, stack: Tracer, bias: Tracer | None) -> Tracer:
    """One of a layer's products, of rows that are sorted."""
    return _projected(x, ends, stack, bias).astype(x.dtype)


def _projected(x: Tracer, ends: Tracer, stack: Tracer, bias: Tracer | None) -> Tracer:
    y = matmul(x, stack.mT, ends=ends)
    return y if bias is None else y + per_group(bias, ends)


def _network(
    x: Tracer,
    token: Tracer | None,
    weights: Tracer,
    ends: Tracer,
    gate: Tracer,
    value: Tracer | None,
    down: Tracer,
    gate_bias: Tracer | None,
    value_bias: Tracer | None,
    down_bias: Tracer | None,
    joined: str | None,
    activation: str | Callable[..., Tracer],
    narrow: str | None,
    block: tuple[int, int | None],
) -> Tracer:
    """Each row through its expert, weighted. The rows are `x[token]`, or in training `x` itself."""

    def operand(y: Tracer) -> Tracer:
        return symmetric_operand(y, narrow, block) if narrow else y.astype(x.dtype)

    # A token is quantised once, however many experts it goes to.
    rows = operand(x) if token is None else operand(x)[token]
    y = _projected(rows, ends, gate, gate_bias)
    parts: tuple[Tracer, ...] = (y,)
    if value is not None:
        parts = y, _projected(rows, ends, value, value_bias)
    elif joined:
        parts = (y[:, ::2], y[:, 1::2]) if joined == _INTERLEAVED else split(y, 2)
    if callable(activation):
        hidden = activation(*parts)
    else:
        hidden = ACTIVATIONS[activation](parts[0])
        hidden = hidden * parts[1] if parts[1:] else hidden
    if not isinstance(hidden, Tracer):
        raise error_here(f"activation must return a traced value, found {type(hidden).__name__}")
    if hidden.ndim != 2:
        raise error_here(f"activation must return a row for each row, found rank {hidden.ndim}")
    if token is None and down_bias is None:
        # The weights' gradient then needs no result of the second product.
        return _projected(operand(hidden * weights), ends, down, None)
    return _projected(operand(hidden), ends, down, down_bias) * weights


def _pair(name: str, given: Any) -> tuple[Any, Any]:
    if not isinstance(given, (tuple, list)):
        return given, None
    if len(given) != 2 or given[0] is None or given[1] is None:
        raise error_here(f"{name} is one stack, or a pair: the gate's and the value's")
    return given[0], given[1]


def _check_tokens(x: Any, ids: Any, weights: Any) -> None:
    if not is_floats(x) or x.element_size() < 2:
        raise error_here(f"x is a tensor of floats of 16 bits or more; found {described(x)}")
    is_integers = isinstance(ids, torch.Tensor) and ids.dtype in _ID_TYPES
    if not is_integers or not ids.ndim or ids.shape[:-1] != x.shape[:-1]:
        raise error_here(
            f"expert_ids are integers, [..., top] for an x of shape {list(x.shape)}; "
            f"found {described(ids)}"
        )
    if not is_floats(weights) or weights.shape != ids.shape:
        raise error_here(
            f"expert_weights are floats of the ids' shape, {list(ids.shape)}; "
            f"found {described(weights)}"
        )


def _checked_stacks(x: Any, gate: Any, value: Any, down: Any, interleaved: bool) -> str | None:
    """Gives how the first stack holds the value too, if its shape says that it does."""
    ups = [gate] if value is None else [gate, value]
    for name, stack in [("down", down), *[("up", each) for each in ups]]:
        if not (is_floats(stack) or isinstance(stack, Weight)) or len(stack.shape) != 3:
            raise error_here(
                f"{name} is a stack of matrices, as floats or from gemmc.load_weight; "
                f"found {described(stack)}"
            )
        if isinstance(stack, Weight) and stack.order is not None:
            raise error_here(
                f"{name} has activation reordering, which differs from expert to expert; "
                "run it as a gemmc.nn.Linear"
            )
    count, width, inner = down.shape
    if not count:
        raise error_here(f"a layer needs an expert, but down has shape {list(down.shape)}")
    is_joint = value is None and gate.shape[1] != inner
    wanted = count, 2 * inner if is_joint else inner, width
    if width != x.shape[-1] or any([tuple(each.shape) != wanted for each in ups]):  # noqa: C419
        found = " and ".join([str(list(each.shape)) for each in ups])
        raise error_here(
            f"with H = {x.shape[-1]}, down is [E, H, I], and up is [E, 2 * I, H], [E, I, H] or a "
            f"pair of those; found {list(down.shape)} for down, and {found} for up"
        )
    if not isinstance(interleaved, bool):
        raise error_here(f"interleaved is True or False; found {interleaved!r}")
    if interleaved and not is_joint:
        raise error_here("interleaved is for an up of [E, 2 * I, H], whose rows alternate")
    return (_INTERLEAVED if interleaved else _HALVES) if is_joint else None


def _check_devices(x: Any, *others: Any) -> None:
    names = "expert_ids", "expert_weights", "up", "up", "down", "up_bias", "up_bias", "down_bias"
    for name, given in zip(names, others, strict=True):
        array = given.arrays[0] if isinstance(given, Weight) else given
        if isinstance(array, torch.Tensor) and array.device != x.device:
            raise error_here(f"{name} is on {array.device}, but x is on {x.device}")


def _quantized_as(scheme: Activations | None) -> tuple[str | None, tuple[int, int | None]]:
    """The type of the products' inputs, and what shares a scale."""
    if scheme is None:
        return None, (1, None)
    if not isinstance(scheme, Activations):
        raise error_here(f"quantize is a gemmc.nn.Activations or None; found {scheme!r}")
    checked_activations(scheme)
    if scheme.static or not scheme.symmetric:
        raise error_here(f"quantize is symmetric and not static; found {scheme!r}")
    return scheme.dtype, (1, scheme.group_size)
