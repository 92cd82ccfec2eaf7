"""The scales with which a layer quantises its input, as compressed-tensors defines them."""

from __future__ import annotations

from typing import Any

from gemmc.dialect.plan.workload import WHOLE
from gemmc.frontend.tracing import functions
from gemmc.frontend.tracing.matmul_functions import scale
from gemmc.frontend.tracing.promotion import cast
from gemmc.frontend.tracing.quantizing import quantized
from gemmc.frontend.tracing.record_reshape import cuttable
from gemmc.frontend.tracing.tracer import Tracer, operand_of
from gemmc.runtime.dtypes import DTYPES

_LEAST, _GREATEST = DTYPES["i8"].finite_range


def symmetric_operand(x: Tracer, dtype: str, block: tuple[int, int | None]) -> Tracer:
    """`x` in 8 bits, with a scale for each block."""
    # The largest magnitude becomes half the type's range. For i8 that is 127.5, which is more
    # than `quantize` takes.
    least, greatest = DTYPES[dtype].finite_range
    limit = (greatest - least) / 2
    wide = cast(cuttable("quantize", operand_of(x), min_rank=2), "f32")
    parts = quantized(wide, dtype, [size or WHOLE for size in block], limit, "f32")
    values, scales = (Tracer(part, "quantize") for part in parts)
    return scale(values, scales, block)


def row_range(x: Tracer) -> tuple[Any, Any]:
    """The scale and zero point with which i8 spans each row, and 0."""
    low = functions.minimum(x.min(-1, keepdims=True), 0)
    high = functions.maximum(x.max(-1, keepdims=True), 0)
    step = functions.maximum((high - low) / (_GREATEST - _LEAST), DTYPES["f32"].smallest_normal)
    return step, functions.round(_LEAST - low / step)


def nan_in_rows(x: Tracer, step: Tracer) -> Tracer:
    """`step` for each row, or NaN if the row has one. i8 has no code that could carry it."""
    largest = x.max(-1, keepdims=True)
    return functions.where(largest == largest, step, largest.astype("f32"))
