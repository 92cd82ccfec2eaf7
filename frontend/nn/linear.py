"""`gemmc.nn.Linear`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch

from gemmc.dialect.ir.limits import BLOCK_SIZES
from gemmc.dialect.rules.operands import K_BLOCK_MULTIPLE
from gemmc.frontend.errors import error_here
from gemmc.frontend.nn.checks import (
    check_bias,
    check_pairing,
    check_weight,
    misfit,
    refuse_assignment,
)
from gemmc.frontend.nn.stored import Stored
from gemmc.frontend.weights.checkpoints import INPUT_NAMES, checked_options, read
from gemmc.frontend.weights.layer import Activations, Form, jitted_layer
from gemmc.frontend.weights.tensors import Options
from gemmc.runtime.errors import Error
from gemmc.runtime.support.eager import records_gradient
from gemmc.runtime.weights import Weight

_GROUP_SIZES = tuple(size for size in BLOCK_SIZES if size % K_BLOCK_MULTIPLE == 0)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Linear(torch.nn.Module):  # type: ignore[misc]
    """`x @ w.T + bias`, from a layer's tensors under their checkpoint names.

    The format and its options are `load_weight`'s. `activations` says how to quantise `x`, if at
    all. Tensors with a leading axis make a stack of experts, which is called with `ends`.
    """

    def __init__(
        self,
        format: str,
        *,
        bias: Any = None,
        activations: Activations | None = None,
        bits: int | None = None,
        group_size: int | None = None,
        block: tuple[int, int] | None = None,
        zero_borrows: bool | None = None,
        reorder: bool = True,
        **tensors: Any,
    ) -> None:
        super().__init__()
        options = checked_options(format, Options(group_size, zero_borrows, bits, block, reorder))
        self.activations = checked_activations(activations)
        self._load(format, options, tensors | {"bias": bias})

    def _load(
        self,
        format: str,
        options: Options,
        given: Mapping[str, Any],
        shape: tuple[int, ...] | None = None,
    ) -> None:
        for name, value in given.items():
            if value is not None and (problem := misfit(name, value)):
                raise error_here(problem)
        tensors = {name: value.detach() for name, value in given.items() if value is not None}
        bias = tensors.pop("bias", None)
        own = {name: value for name, value in tensors.items() if name not in INPUT_NAMES}
        weight, axes = read(format, own, options)
        check_weight(weight, own, shape)
        check_bias("bias", bias, weight)
        check_pairing(self.activations, weight)
        if bias is not None:
            bias = torch.nn.Parameter(bias.to(weight.arrays[0].device, copy=True), False)
        parts = ("block_scales" if part == "scales" else part for part in weight.encoding.parts)
        arrays = dict(zip(parts, weight.arrays, strict=True))
        arrays |= _for_activations(self.activations, weight, tensors)

        for name, array in {**arrays, "order": weight.order}.items():
            self.register_buffer(name, _written_over(self._buffers.get(name), array), False)
        self.register_parameter("bias", _written_over(self._parameters.get("bias"), bias))
        self.out_features, self.in_features = weight.shape[-2:]
        self._shape, self._encoding = weight.shape, weight.encoding
        self._stored = Stored.of(format, options, tensors, axes)
        is_reordered = weight.order is not None and len(weight.shape) == 2
        # A bias may be assigned or removed later.
        forms = (
            Form(weight.encoding, self.activations, has_bias, is_reordered)
            for has_bias in (False, True)
        )
        self._unbiased, self._biased = ((str(form), form.parts) for form in forms)
        # A gradient passes straight through only the default i8, so other i8 borrows that one's.
        plain = Form(weight.encoding, Activations("i8"), False, is_reordered)
        scheme = self.activations
        borrows = scheme and scheme.dtype == "i8" and (scheme.static or not scheme.symmetric)
        self._stand_in = (str(plain), plain.parts) if borrows else None
        self._repacked = {"weight", *tensors} - arrays.keys()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_repacked", ()):
            refuse_assignment(name)
        super().__setattr__(name, value)

    def _form_and_arrays(self) -> tuple[str, list[Any]]:
        """The text of the layer's `Form`, and the arrays that its function takes after `x`."""
        form, parts = self._unbiased if self.bias is None else self._biased
        return form, [getattr(self, name) for name in parts]

    @property
    def scales(self) -> Any:
        """The buffer has another name, as a checkpoint's `scales` must not pass for it."""
        return self.block_scales

    @property
    def weight(self) -> Weight:
        """An argument for a jitted function, which shares this layer's memory."""
        arrays = tuple(getattr(self, name) for name in self._encoding.parts)
        return Weight(self._shape, self._encoding, arrays, self.order)

    def forward(self, x: Any, ends: Any = None) -> Any:
        """Takes `[..., K]` to `[..., N]`. For a stack, `ends` holds where each one's rows end."""
        if x.shape[-1:] != (self.in_features,) or not x.is_floating_point():
            raise error_here(
                f"the layer takes floats of shape [..., {self.in_features}]; "
                f"found {x.dtype} of shape {list(x.shape)}"
            )
        if (ends is None) != (len(self._shape) == 2):
            raise error_here("a stack of experts is called with ends, and one matrix without")
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        rows = self._in_order(x.reshape(-1, self.in_features), ends)
        form, (values, *arrays) = self._form_and_arrays()
        groups = [] if ends is None else [ends]
        others = [*arrays, *groups]
        if self._stand_in and records_gradient(rows):
            twin, parts = self._stand_in
            own = [getattr(self, name) for name in parts]
            y = _StraightThrough.apply(
                _jitted(form)(rows.detach(), values, *others),
                _jitted(twin)(rows, *own, *groups),
            )
        # Only the jitted function has a gradient.
        elif torch.compiler.is_dynamo_compiling() and not records_gradient(rows, *arrays):
            from gemmc.frontend.torch_backend.linear_op import LINEAR

            y = LINEAR(rows, values, others, form)
        else:
            y = _jitted(form)(rows, values, *others)
        return y.reshape(*x.shape[:-1], self.out_features)

    def _in_order(self, rows: Any, ends: Any) -> Any:
        """PyTorch gathers a stack's columns, as a kernel has one index for all rows."""
        if self.order is None or ends is None:
            return rows
        numbers = torch.arange(rows.shape[0], device=ends.device, dtype=ends.dtype)
        experts = torch.searchsorted(ends, numbers, right=True).clamp(max=self._shape[0] - 1)
        return rows.gather(1, self.order[experts])

    def shard(self, dim: int, index: int, count: int) -> Linear:
        """One of `count` equal parts of the outputs (`dim=0`) or of the inputs (`dim=1`).

        The results of parts of the inputs add up to the whole, as only the first has the bias.
        """
        if (
            {type(dim), type(index), type(count)} != {int}
            or dim not in (0, 1)
            or not 0 <= index < count
        ):
            raise error_here(
                "shard takes a dim of 0 or 1, and an index from 0 to count - 1; "
                f"found {dim!r}, {index!r} and {count!r}"
            )
        options, tensors = self._stored.cut(self.weight, dim, index, count)
        if self.bias is not None and (dim == 0 or index == 0):
            tensors["bias"] = self.bias.chunk(count, -1)[index] if dim == 0 else self.bias
        moved = {name: tensor.to(self.values.device) for name, tensor in tensors.items()}
        return Linear(
            self._stored.format, activations=self.activations, **options._asdict(), **moved
        )

    def compile_ahead(self, dtype: Any) -> None:
        """On a GPU, starts to compile in the background for any number of rows of this type."""
        if self.values.is_cuda:
            from gemmc.frontend.torch_backend.op import compile_ahead

            x = self.values.new_empty((1, self.in_features), dtype=dtype)
            ends = [x.new_empty(count, dtype=torch.int32) for count in self._shape[:-2]]
            form, arrays = self._form_and_arrays()
            compile_ahead(jitted_layer(form), [x, *arrays, *ends], every_m=True)

    def extra_repr(self) -> str:
        quantised = f", activations={self.activations}" if self.activations else ""
        return (
            f"{self._stored.format!r}, {list(self._shape)} of {self._encoding}, "
            f"bias={self.bias is not None}{quantised}"
        )

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        """`.to(dtype)` casts every float, so the quantised arrays pass through it as integers."""

        def moved(tensor: Any) -> Any:
            if isinstance(tensor, torch.nn.Parameter):
                return fn(tensor)
            result = fn(bits := tensor.view(_INTEGERS[tensor.element_size()]))
            # `.type()` casts integers too.
            is_cast = result.dtype != bits.dtype
            return tensor.to(result.device) if is_cast else result.view(tensor.dtype)

        return super()._apply(moved, recurse)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name, tensor in self._stored.restored(self.weight).items():
            destination[prefix + name] = tensor
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state: Mapping[str, Any],
        prefix: str,
        metadata: Mapping[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Repacks the tensors. They must have the names and shapes of those that were loaded."""
        given = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        names = {*self._stored.tensors, *(["bias"] if self.bias is not None else [])}
        missing += sorted(prefix + name for name in names - given.keys())
        unexpected += sorted(prefix + name for name in given.keys() - names)
        if names.isdisjoint(given):
            return
        # The text of NF4's state varies in length, and has no axes.
        stored = self._stored
        shapes = {name: stored.tensors[name].shape for name, axes in stored.axes.items() if axes}
        for name in sorted(names & given.keys()):
            if problem := misfit(prefix + name, given[name], shapes.get(name)):
                errors.append(problem)
                return
        tensors = (self.state_dict() if names - given.keys() else {}) | given
        # A layer on the meta device takes the device of what it is given.
        home = given[min(names & given.keys())] if self.values.is_meta else self.values
        if self.values.is_meta and any(tensors[name].is_meta for name in names):
            errors.append(f"'{prefix.removesuffix('.')}' is on meta, so it needs all its tensors")
            return
        moved = {name: tensors[name].to(home.device) for name in sorted(names)}
        if self.bias is not None:
            moved["bias"] = moved["bias"].to(self.bias.dtype)
        try:
            self._load(stored.format, stored.options, moved, self._shape)
        except Error as error:
            errors.append(f"in '{prefix.removesuffix('.')}': {error}")


class _Functions(ModuleType):
    """Each form's jitted function. Dynamo reads a module's attribute, but would trace a call."""

    def __getattr__(self, form: str) -> Any:
        if form.isidentifier():
            raise AttributeError(form)
        return jitted_layer(form)


_functions = _Functions("gemmc_layers")


def _jitted(form: str) -> Any:
    """An eager call is spared the microsecond that a missing attribute takes."""
    return getattr(_functions, form) if torch.compiler.is_dynamo_compiling() else jitted_layer(form)


class _StraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """Has the values of `y`, and gives its gradient to `twin` as well."""

    @staticmethod
    def forward(context: Any, y: Any, twin: Any) -> Any:
        # Autograd would take `y` itself for a view, which no one may change in place.
        return y.clone()

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, Any]:
        return gradient, gradient


def _written_over(old: Any, new: Any) -> Any:
    """`old` with the values of `new` if that fits, since a CUDA graph may hold its address."""
    if old is None or new is None:
        return new
    if len({(t.shape, t.stride(), t.dtype, t.device) for t in (old, new)}) > 1:
        return new
    with torch.no_grad():
        return old.copy_(new)


def checked_activations(scheme: Activations | None) -> Activations | None:
    if scheme is None:
        return None
    if not isinstance(scheme, Activations):
        problem = "is a gemmc.nn.Activations or None"
    elif scheme.dtype not in ("e4m3", "i8"):
        problem = 'are quantised to "e4m3" or "i8"'
    elif scheme.group_size not in (None, *_GROUP_SIZES):
        problem = f"have a group_size of {', '.join(map(str, _GROUP_SIZES))} or None"
    elif scheme.group_size and (scheme.static or not scheme.symmetric):
        problem = "in groups are symmetric, and not static"
    elif not scheme.symmetric and scheme.dtype != "i8":
        problem = 'have a zero point only in "i8"'
    else:
        return scheme
    raise error_here(f"activations {problem}; found {scheme!r}")


def _for_activations(
    scheme: Activations | None, weight: Weight, tensors: Mapping[str, Any]
) -> dict[str, Any]:
    """The arrays that quantising the input needs."""
    arrays: dict[str, Any] = {}
    if scheme is None:
        return arrays
    values = weight.arrays[0]
    if scheme.static and len(weight.shape) > 2:
        raise error_here("a stack of experts takes no static activations; scale each token")
    for name in ("input_scale", "input_zero_point")[: scheme.static * (2 - scheme.symmetric)]:
        if name not in tensors or tensors[name].numel() != 1:
            found = f"has shape {list(tensors[name].shape)}" if name in tensors else "is missing"
            raise error_here(f"'{name}' {found}; static activations need one number")
        arrays[name] = tensors[name].reshape(()).to(values.device, torch.float32, copy=True)
    if scheme.static and not 0 < (step := float(arrays["input_scale"])) < math.inf:
        raise error_here(f"'input_scale' is {step}; static activations need a positive number")
    zero = tensors.get("input_zero_point")
    if scheme.static and scheme.symmetric and zero is not None and zero.float().any():
        raise error_here("'input_zero_point' is not 0, but the activations are symmetric")
    if not scheme.symmetric:
        if weight.encoding[:3] != ("i8", (1, None), 0):
            raise error_here(
                "activations with a zero point need a symmetric i8 weight with a scale for each "
                f"channel or tensor; found {weight.encoding}"
            )
        scales = weight.arrays[1][..., 0].float() if weight.encoding.has_scales else 1.0
        arrays["row_sums"] = values.sum(-1, dtype=torch.int32) * scales
    return arrays
