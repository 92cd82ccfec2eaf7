"""gemmc in a host's own context and pass manager. `examples/embedding.py` also runs a kernel."""

import pytest
from mlir import ir
from mlir.passmanager import PassManager
from support.ir.linalg_text import Function
from support.tools import PRODUCT, ROOT

import gemmc
from gemmc.dialect.ir.definition import irdl_text
from gemmc.dialect.ir.diagnostics import MLIRError
from gemmc.frontend.embedding import IRDL_FILE, Backend


def run(text, **options):
    with ir.Context() as context:
        backend, manager = Backend(context, **options), PassManager("builtin.module")
        module = ir.Module.parse(text)
        backend.add_import(manager)
        manager.add("inline,canonicalize,cse")
        backend.add_compilation(manager)
        manager.run(module.operation)
        return backend, str(module)


def test_equal_layers_share_their_code_and_leave_declarations():
    f = Function()
    x = f.argument((16, 16), "f16")
    for _ in range(2):
        x = f.cast("truncf", f.named("matmul", [x, f.argument((16, 16), "f16")], (16, 16)), "f16")
    backend, text = run(f.text(x), target="sm_80", config={"stages": 2})
    first, second = (backend.kernels[f"main_gemm{number}"] for number in range(2))
    assert first.program.variants is second.program.variants and second.name == "main_gemm1"
    assert ".target sm_80" in first.ptx and first.config["stages"] == 2
    assert text.count("call @main_gemm") == 2 and '"gemm.' not in text and "linalg" not in text


def test_an_error_fails_the_pipeline_with_a_diagnostic_at_its_place():
    with pytest.raises(MLIRError, match=r'"-":1:1: illegal config'):
        run(PRODUCT, target="sm_89", config={"tile": (256, 256, 128), "stages": 8})
    with pytest.raises(gemmc.Error, match="did you mean 'sm_80'"):
        run(PRODUCT, target="sm80")


def test_the_irdl_file_is_current():
    command = f"gemm-opt --print-irdl -o {IRDL_FILE.resolve().relative_to(ROOT)}"
    assert IRDL_FILE.read_text() == irdl_text(), f"it is stale; run: {command}"


def test_the_example_is_short():
    assert len((ROOT / "examples" / "embedding.py").read_text().splitlines()) < 50
