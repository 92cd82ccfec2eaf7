"""Roles and pipelines serve more schedules than the passes make."""

from pathlib import Path

import numpy as np
from support.guarded import Guarded, assert_equal, small_integers
from support.pipelines import compile_with

from gemmc.passes.convert_to_nvvm import ConvertToNvvm
from gemmc.passes.mainloop.overlap_mma import OverlapMma
from gemmc.runtime import Kernel

EPILOGUE_ROLE = Path(__file__).parent / "Inputs" / "epilogue-role.mlir"


def test_an_accumulator_reaches_another_role_through_a_buffer():
    compiled = compile_with([OverlapMma(), ConvertToNvvm()], EPILOGUE_ROLE.read_text(), None, {})
    # One CTA takes all five work tiles, so both pipelines go round more than twice.
    kernel = Kernel(compiled.program, max_sms=1)
    m, n, k = 300, 56, 120
    a, b = small_integers(m, k), small_integers(k, n)
    with Guarded() as arrays:
        out = arrays.output((m, n), "f32")
        kernel(arrays.input(a, "f16"), arrays.input(b, "f16"), out=out)
        assert_equal(out, np.maximum(a @ b, 0), "f32")
