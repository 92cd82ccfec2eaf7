"""`gemm-opt --emit=c`: what the header computes, whom it refuses, and that it builds."""

import ctypes
import itertools
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.kernels import tiny
from support.kernels.c_programs import compile_c, cuda_include, library
from support.tools import EXAMPLE, run_tool

from gemmc.runtime import Kernel
from gemmc.runtime.c_header import c_header, syntax
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import Assumption
from gemmc.runtime.format.expressions import Expressions

HERE = Path(__file__).parent
EXPRESSIONS = [
    *("a & b", "a | b", "a ^ b", "power(a, b)"),
    *(f"a {sign} b" for sign in ("+", "-", "*", "//", "%", "==", "!=", "<", "<=", ">", ">=")),
    *("-a", "not a", "a and b", "a or b", "a or b or 5", "a and b and 5", "b and a // b"),
    *("not b or a % b", "-3 < a <= b", "min(a, b, 2)", "max(a, b)", "ceildiv(a, b)"),
    "(a < b) * 4294967296 + (a == b)",
]


def test_expressions_mean_what_they_do_in_python(tmp_path):
    cases = (f"case {i}: return {syntax.expression(e, str)};" for i, e in enumerate(EXPRESSIONS))
    source = f"""{c_header(Kernel(tiny.axpy()))}
        static int64_t value(gemmc_call *call, int i, int64_t a, int64_t b) {{
          switch (i) {{ {" ".join(cases)} default: return 0; }}
        }}
        int evaluate(int i, int64_t a, int64_t b, int64_t *result) {{
          gemmc_call call = {{NULL, 0, 0, 0, 0, {{CUDA_SUCCESS, NULL}}, 0, {{0}}}};
          *result = value(&call, i, a, b);
          return (int)call.status.code;
        }}"""
    evaluate, result = library(tmp_path, source, "-O1").evaluate, ctypes.c_int64()
    numbers = [0, 1, -1, 2, 7, -7, 2**31, 2**32 + 1, -(2**62) - 1, 2**63 - 1]
    for (i, text), a, b in itertools.product(enumerate(EXPRESSIONS), numbers, numbers):
        failed = evaluate(i, ctypes.c_int64(a), ctypes.c_int64(b), ctypes.byref(result))
        try:
            (wanted,) = Expressions([text], "ab")({"a": a, "b": b})
        except Error:
            wanted = 2**63
        assert bool(failed) == (not -(2**63) <= wanted < 2**63), (text, a, b)
        assert failed or result.value == wanted, (text, a, b)


@pytest.mark.parametrize("compiler", [("cc", "-std=c99"), ("c++", "-xc++")], ids=["C", "C++"])
def test_names_stay_names(tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    names = ["int", '*/ "??/\n#error é', "int", "$x\\"]
    guard = (Assumption("arg1_size0", '{arg1} */ " \\'),)
    program = tiny.axpy(tiny.axpy_variant(guard=guard))
    own = program.signature
    *arguments, result = (
        replace(each, name=name)
        for each, name in zip(own.arguments + own.results, names, strict=True)
    )
    signature = replace(own, arguments=tuple(arguments), results=(result,))
    header = c_header(Kernel(replace(program, name="0 */\n#error", signature=signature)))
    (tmp_path / "odd.c").write_text(
        f"{header}void use(void) {{ gemmc_0_____error_load(NULL, 0); }}\n"
    )
    assert header.isascii()
    compile_c(tmp_path, "-fsyntax-only", "odd.c", compiler=compiler)


def test_overlaps_are_found_as_numpy_finds_them(tmp_path):
    source = f"""{c_header(Kernel(tiny.axpy()))}
        int meet(int64_t *numbers) {{
          gemmc_value values[2];
          gemmc_call call = {{values, 0, 0, 0, 0, {{CUDA_SUCCESS, NULL}}, 0, {{0}}}};
          for (int i = 0; i < 2; ++i, numbers += 7) {{
            values[i].address = numbers[0];
            memcpy(values[i].size, numbers + 1, 24);
            memcpy(values[i].stride, numbers + 4, 24);
          }}
          return gemmc_meet(gemmc_bytes_of(&call, 0, 3, 2), gemmc_bytes_of(&call, 1, 3, 4));
        }}"""
    meet, random = library(tmp_path, source).meet, np.random.default_rng(0)
    memory, answers = np.zeros(4096, np.uint8), []
    for _ in range(3000):
        views, numbers = [], []
        for width in (2, 4):
            shape, strides = random.integers(1, 6, 3), [*random.choice([0, 8, 13, 16, 48], 2), 1]
            offset, steps = width * random.integers(40), [width * step for step in strides]
            views.append(np.ndarray(shape, f"u{width}", memory, offset, steps))
            numbers += [views[-1].ctypes.data, *shape, *strides]
        answers.append(np.shares_memory(*views))
        assert meet((ctypes.c_int64 * 14)(*numbers)) == answers[-1], numbers
    assert 0.2 < np.mean(answers) < 0.8


def test_two_kernels_of_one_function_need_names(tmp_path):
    kernels = [Kernel(tiny.axpy(), max_sms=limit) for limit in (None, 2)]
    named = c_header(kernels[0]) + c_header(kernels[1], name="narrow")
    uses = "void use(void) { gemmc_axpy_load(NULL, 0); gemmc_narrow_load(NULL, 0); }\n"
    (tmp_path / "named.c").write_text(named + uses)
    compile_c(tmp_path, "-fsyntax-only", "named.c")
    command = ["cc", "-E", f"-I{cuda_include()}", "-o", os.devnull, "-"]
    run = subprocess.run(
        command, input="".join(map(c_header, kernels)), text=True, capture_output=True
    )
    assert "another header has a kernel named axpy" in run.stderr
    for name in ("", "a b", 3):
        with pytest.raises(Error, match="a header's name has only ASCII letters"):
            c_header(kernels[0], name=name)


def test_what_a_header_cannot_hold_is_refused():
    with pytest.raises(Error, match="a table of problems"):
        c_header(Kernel(tiny.axpy_table()))
    with pytest.raises(Error, match="9 variants; a C header takes up to 8"):
        c_header(Kernel(tiny.axpy(*[tiny.axpy_variant()] * 9)))
    with pytest.raises(Error, match=re.escape("below 2^63")):
        c_header(Kernel(tiny.axpy(tiny.axpy_variant(workspace_bytes=str(2**63)))))
    with pytest.raises(Error, match="takes a compiled kernel; got str"):
        c_header("k.gemm")


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(["-p", "support.fake.driver"], id="fake"),
        pytest.param([], id="real", marks=pytest.mark.gpu),
    ],
)
def test_headers_and_the_example_on_a_driver(options):
    cuda_include()
    command = [sys.executable, "-m", "pytest", "-q", *options, HERE / "c_header_cases.py"]
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.gpu
def test_the_example_runs_as_a_program_of_its_own(tmp_path):
    from gemmc.frontend.compile.compiler import local_target

    options = [f"--target={local_target().name}", "--emit=c", "-o", tmp_path / "linear_gelu.h"]
    assert run_tool("gemm-opt", EXAMPLE, *options).returncode == 0
    driver = Path(re.search(r"/\S*libcuda\.so\S*", Path("/proc/self/maps").read_text())[0])
    compile_c(
        tmp_path, "-O2", EXAMPLE.with_suffix(".c"), driver, f"-Wl,-rpath,{driver.parent}", "-lm"
    )
    for sizes in ("1024 768 256", "33 21 19"):
        run = subprocess.run([tmp_path / "a.out", *sizes.split()], capture_output=True, text=True)
        assert "PASS" in run.stdout, run.stdout + run.stderr
