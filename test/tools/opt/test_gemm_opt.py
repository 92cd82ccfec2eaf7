"""What lit cannot check without `not`: failures, exit statuses and binary output."""

import os
import pty
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tools import EXAMPLE, PRODUCT, damaged, error_of, run_tool

from gemmc.dialect.context import create_context
from gemmc.dialect.printing import WIDTH
from gemmc.frontend.compile.parsing import Diagnostic, Source
from gemmc.passes.pipeline import PIPELINE
from gemmc.runtime.errors import Error
from gemmc.tools import gemm_opt
from gemmc.tools.opt.expectations import unmet_expectations
from gemmc.tools.opt.pass_pipeline import step_from_flag

# The back end has no `exp` for this target and ends the process.
KILLS_LLVM = """
gpu.module @kernels [#nvvm.target<chip = "sm_80">] {
  llvm.func @kernel(%x: f32, %out: !llvm.ptr) attributes {gpu.kernel, nvvm.kernel} {
    %y = llvm.intr.exp(%x) : (f32) -> f32
    llvm.store %y, %out : f32, !llvm.ptr
    llvm.return
  }
}
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--gemm-select-atoms"], "did you mean '--gemm-select-atom'?"),
        (["--split-input"], "did you mean '--split-input-file'?"),
        (["--target=sm80"], "did you mean 'sm_80'?"),
        (["--m=-1"], "expected a whole number"),
        (["--emit=sass"], "invalid choice"),
        (["--config=tile"], "--config takes fields such as"),
        (["--config=tile=128x128x64x2"], "'tile' is 3 positive integers"),
        (["--cse=depth=1"], "no such option depth"),
        (["--gemm-select-atom=chip=sm_80"], "has no option 'chip'; its options: target"),
        (["--gemm-select-atom=target"], "takes <string>"),
        (["--pass-pipeline=cse"], "has the form 'builtin.module(pass,...)'"),
        (["--pass-pipeline=builtin.module(func.func(cse)"], "brackets do not match"),
        (["--pass-pipeline=builtin.module(canonicalise)"], "did you mean 'canonicalize'?"),
        (["--pass-pipeline=builtin.module(gpu.module(gemm-select-atom))"], "not gpu.module"),
        (["--pass-pipeline=builtin.module(cse)", "--cse"], "cannot be mixed"),
        (["--emit=cubin", "--split-input-file"], "writes one kernel"),
        (["--emit=ptx", "--name=f"], "needs --emit=c"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_options_are_refused_before_the_input_is_read(words, message):
    with pytest.raises(Error, match=re.escape(message)):
        gemm_opt.run(["absent.mlir", *words])


def test_an_upstream_pass_nests_under_the_op_that_it_needs():
    assert step_from_flag("convert-gpu-to-nvvm", create_context(), []).anchors == ("gpu.module",)


def test_help_lists_every_pass_and_its_options():
    run = run_tool("gemm-opt", "-help")
    assert run.returncode == 0
    assert re.findall(r"^  --(\S*gemm\S*) ", run.stdout, re.MULTILINE) == list(
        dict.fromkeys(["convert-linalg-to-gemm", *(kind.name for kind in PIPELINE)])
    )
    assert "target=<string>" in run.stdout


def test_the_irdl_is_printed(capfd):
    assert gemm_opt.run(["--print-irdl"]) == 0
    assert "irdl.operation @matmul" in capfd.readouterr().out


def test_an_error_quotes_its_line_and_leaves_the_old_output(tmp_path):
    output = tmp_path / "out.mlir"
    output.write_text("old")
    text = f"{PRODUCT}// -----\n{PRODUCT.replace('%a, %b', '%a, %z')}"
    message = error_of(run_tool("gemm-opt", "--split-input-file", "-o", output, stdin=text))
    first, quoted, caret = message.splitlines()
    assert first.startswith("<stdin>:7:26: error: use of undeclared SSA value")
    assert quoted[caret.index("^") :].startswith("%z")
    assert output.read_text() == "old"
    assert os.listdir(tmp_path) == ["out.mlir"]


def test_an_unwritable_output_is_one_message(tmp_path):
    run = run_tool("gemm-opt", EXAMPLE, "-o", tmp_path / "absent" / "out.mlir")
    assert "cannot write" in error_of(run)


def test_a_fatal_error_in_llvm_is_one_message():
    run = run_tool("gemm-opt", "--gpu-module-to-binary=format=isa", stdin=KILLS_LLVM)
    assert "pass 'gpu-module-to-binary' failed" in error_of(run)


def test_a_target_that_comes_too_late_is_refused():
    run = run_tool("gemm-opt", "--target=sm_89", stdin=KILLS_LLVM)
    assert "sm_89 comes too late: this kernel is already lowered for sm_80" in error_of(run)


def test_binary_output_is_not_for_a_terminal():
    reader, terminal = pty.openpty()
    try:
        run = run_tool("gemm-opt", EXAMPLE, "--emit=kernel", stdout=terminal)
    finally:
        os.close(reader)
        os.close(terminal)
    assert "use -o FILE" in error_of(run)


def test_a_cubin_is_an_elf_file(tmp_path):
    run = run_tool("gemm-opt", "--emit=cubin", "-o", tmp_path / "k.cubin", stdin=PRODUCT)
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "k.cubin").read_bytes().startswith(b"\x7fELF")


def test_wrong_expectations_fail_the_run():
    run = run_tool("gemm-opt", "--verify-diagnostics", stdin="// expected-error {{never}}\n")
    assert '<stdin>:1:4: error: expected error "never" was not produced' in error_of(run)


@pytest.mark.parametrize(
    ("comment", "met"),
    [
        ("expected-error@+1 {{a.c}}", False),
        ("expected-error-re@+1 {{a{{.}}c}}", True),
        ("expected-error@below {{abc}}", True),
        ("expected-error {{abc}}", False),
        ("expected-note@+1 {{abc}}", False),
    ],
)
def test_an_expectation_must_match_in_text_line_and_severity(comment, met):
    reported = [Diagnostic(("in.mlir", 2, 1), "abc")]
    unmet = unmet_expectations(Source("in.mlir", f"// {comment}\nop\n"), reported)
    assert len(unmet) == (0 if met else 2)


@pytest.fixture(scope="module")
def lower_levels():
    """The IR after each pass that works below the problem level."""
    config = "--config=tile=128x256x64,warps=8x1,split_k=1"
    options = "--emit=nvvm", config, "--mlir-print-ir-after-all"
    run = run_tool("gemm-opt", *options, stdin=PRODUCT)
    assert run.returncode == 0, run.stderr
    dumps = re.split(r"// -----// IR Dump .*\n", run.stderr)[1:]
    return [dump for dump in dict.fromkeys(dumps) if "gemm.matmul" not in dump]


def test_only_a_string_makes_a_line_wide_even_with_the_widest_wgmma(lower_levels):
    assert "m64n256k16" in lower_levels[-1]
    wide = {line for dump in lower_levels for line in dump.split("\n") if len(line) > WIDTH}
    assert all(re.fullmatch(r' *"[^"]*",?', line) for line in wide)
    assert max(map(len, wide)) < 1000


@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_damaged_lower_levels_compile_or_get_one_message(lower_levels, data):
    text = data.draw(damaged(data.draw(st.sampled_from(lower_levels))))
    run = run_tool("gemm-opt", "--emit=ptx", stdin=text)
    if run.returncode:
        assert error_of(run)
        assert not run.stdout
    else:
        assert ".entry" in run.stdout
