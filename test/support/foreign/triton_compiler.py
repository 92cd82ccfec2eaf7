"""Has Triton compile a case to PTX, which needs no GPU."""

import triton
from support.foreign import triton_kernels
from support.foreign.problem import SCALE_BLOCK
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

_TYPES = {
    "f16": "fp16",
    "bf16": "bf16",
    "tf32": "fp32",
    "e4m3": "fp8e4nv",
    "e5m2": "fp8e5",
    "s8": "i8",
    "e2m1": "u8",
    "ue8m0": "u8",
    "ue4m3": "fp8e4nv",
}
_BITS = {"f16": 16, "bf16": 16, "tf32": 32}


def compile_case(case, cache):
    """Gives the PTX, the types of the arguments, and what a launch needs to know."""
    triton.knobs.cache.dir = cache
    triton.knobs.compilation.disable_line_info = True  # The simulator reads no debug sections.
    function = getattr(triton_kernels, case.kernel)
    constants = {"T": case} if case.scale else {"T": case, "a_scales": None, "b_scales": None}
    types = _array_types(case) | {"n": "i32", "k": "i32"} | dict.fromkeys(constants, "constexpr")
    signature = {name: types[name] for name in function.arg_names}
    hints = {
        (at,): [["tt.divisibility", 16]]
        for at, type_ in enumerate(signature.values())
        if type_.startswith(("*", "i32"))
    }
    source = GluonASTSource if case.kernel == "explicit" else ASTSource
    stages = 2 if case.arch >= 120 else 3
    kernel = triton.compile(
        source(function, signature, constants, hints),
        target=GPUTarget("cuda", case.arch, 32),
        options={"num_ctas": case.ctas, "num_stages": stages, "enable_fp_fusion": False},
    )
    launch = {
        "entry": kernel.metadata.name,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
    }
    return kernel.asm["ptx"], signature, kernel.metadata.tensordesc_meta or [], launch


def _array_types(case):
    def type_of(element, box, has_map, layout=""):
        return f"tensordesc<{element}{box}{layout}>" if has_map else f"*{element}"

    all_have_maps = case.kernel == "tensor_maps"
    types = {"c": type_of("i32" if case.a == "s8" else "fp32", [case.m, case.n], all_have_maps)}
    for name, element, rows in (("a", case.a, case.m), ("b", case.b, case.n)):
        order = -1 if name == case.mn_major else 1
        box, layout = [rows, case.k // 2 if element == "e2m1" else case.k][::order], ""
        if case.kernel == "explicit":
            halves = [[1, 0][::order]] * (case.ctas - 1)
            layout = f",{NVMMASharedLayout(case.swizzle, _BITS.get(element, 8), cga_layout=halves)}"
        types[name] = type_of(_TYPES[element], box, case.kernel != "pointers", layout)
        if case.scale:
            box = [1, rows // 128, case.k // SCALE_BLOCK[case.scale] // 4, 2, 256]
            types[f"{name}_scales"] = type_of(_TYPES[case.scale], box, all_have_maps)
    return types
