"""What a quantised linear layer computes, as traced code."""

from __future__ import annotations

import functools
import json
from typing import NamedTuple

from gemmc.frontend.jit.function import Jitted, jit
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.matmul_functions import decoded, matmul, per_group
from gemmc.frontend.tracing.tracer import Tracer
from gemmc.frontend.weights.activations import nan_in_rows, row_range, symmetric_operand
from gemmc.runtime.weights import Encoding


class Activations(NamedTuple):
    """How a layer quantises its input, to "e4m3" or "i8".

    A `static` scale is the checkpoint's `input_scale`. Otherwise each token gets its own, or each
    `group_size` of a token's values. i8 that is not `symmetric` has a zero point too.
    """

    dtype: str
    static: bool = False
    group_size: int | None = None
    symmetric: bool = True


class Form(NamedTuple):
    """All of a layer but its arrays. It travels as text, since a graph holds no objects."""

    encoding: Encoding
    activations: Activations | None
    has_bias: bool
    is_reordered: bool = False

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the layer's arrays. A stack's `ends` come after them."""
        static = self.activations is not None and self.activations.static
        shifted = self.activations is not None and not self.activations.symmetric
        optional = {
            "input_scale": static,
            "input_zero_point": static and shifted,
            "row_sums": shifted,
            "bias": self.has_bias,
            "order": self.is_reordered,
        }
        return *self.encoding.parts, *(name for name, is_there in optional.items() if is_there)

    def __str__(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @classmethod
    def parse(cls, text: str) -> Form:
        (element, block, *rest), activations, *flags = json.loads(text)
        encoding = Encoding(element, tuple(block), *rest)
        return cls(encoding, activations and Activations(*activations), *flags)


@functools.cache
def jitted_layer(text: str) -> Jitted:
    """Takes `x` and the arrays, and gives `x`'s type. All layers of one form share its kernels."""
    form = Form.parse(text)

    def linear(x: Tracer, *arrays: Tracer) -> Tracer:
        return layer(form, x, *arrays).astype(x.dtype)

    return jit(linear)


def layer(form: Form, x: Tracer, *arrays: Tracer) -> Tracer:
    """`x @ w.T + bias` in f32."""
    given = dict(zip((*form.parts, "ends"), arrays, strict=False))
    is_mixed = form.activations is None and {x.dtype, form.encoding.element} == {"f16", "bf16"}
    if form.encoding.sparse and is_mixed:
        # A sparse instruction takes one 16-bit type. A dense layer's `.to()` casts its weight too.
        given["values"] = given["values"].astype(x.dtype)
    w, ends = decoded(form.encoding, iter(given.values())).mT, given.get("ends")
    x = x[..., given["order"]] if form.is_reordered else x

    def of_columns(name: str) -> Tracer:
        return given[name] if ends is None else per_group(given[name], ends)

    y: Tracer
    if (scheme := form.activations) is None:
        y = matmul(x, w, ends=ends)
    elif scheme.symmetric and not scheme.static:
        y = matmul(symmetric_operand(x, scheme.dtype, (1, scheme.group_size)), w, ends=ends)
    else:
        step, zero = (
            (given["input_scale"], given.get("input_zero_point")) if scheme.static else row_range(x)
        )
        # As in `quantize`, a token's own scale costs one division, and not one for each value.
        codes = x / step if scheme.static else x * (1 / step)
        codes = codes if zero is None else codes + zero
        codes = functions.round(codes) if scheme.dtype == "i8" else codes
        if scheme.static and scheme.dtype == "i8":
            step = nan_in_rows(x, step)
        y = matmul(codes.astype(scheme.dtype), w, ends=ends)
        # The zero point leaves the product, which then runs on the int8 instruction.
        y = (y if zero is None else y - zero * of_columns("row_sums")) * step
    return y + of_columns("bias") if form.has_bias else y
