import subprocess
import sys

import cuda.pathfinder
import pytest

from gemmc.lowering.emit import ptxas
from gemmc.runtime.errors import Error


def kernel(body="", directives=""):
    return f""".version 8.7
    .target sm_90a
    .address_size 64
    .visible .entry k(.param .u64 p) {directives} {{
      .reg .b64 %p;
      .reg .b32 %r<64>;
      ld.param.u64 %p, [p];
      {body}
      ret;
    }}"""


@pytest.fixture
def only_path(monkeypatch, tmp_path):
    """A machine with neither the wheel nor a known toolkit, whose PATH is the folder given."""
    monkeypatch.setattr(cuda.pathfinder, "find_nvidia_binary_utility", lambda name: None)
    monkeypatch.setattr(ptxas, "_wheels_ptxas", lambda: None)
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_a_clean_kernel():
    assembly = ptxas.assemble(kernel(), "sm_90a")
    assert assembly.cubin.startswith(b"\x7fELF")
    assert 0 < assembly.registers < 32
    assert (assembly.spill_bytes, assembly.stack_bytes, assembly.warnings) == (0, 0, ())


def test_reports_spills():
    loads = "".join(f"ld.volatile.global.b32 %r{i}, [%p];" for i in range(64))
    stores = "".join(f"st.volatile.global.b32 [%p], %r{i};" for i in range(64))
    assembly = ptxas.assemble(kernel(loads + stores, ".maxnreg 32"), "sm_90a")
    assert assembly.registers <= 32
    assert assembly.spill_bytes > 0 and assembly.stack_bytes > 0


def test_reports_performance_warnings():
    [warning] = ptxas.assemble(kernel("setmaxnreg.inc.sync.aligned.u32 232;"), "sm_90a").warnings
    assert "Potential Performance Loss" in warning


def test_bad_ptx_is_an_error_with_the_line():
    with pytest.raises(Error, match=r"(?s)cannot assemble the kernel for sm_90a.*line 8"):
        ptxas.assemble(kernel("frobnicate.b32 %r0;"), "sm_90a")


def test_a_full_disk_is_named(monkeypatch, tmp_path):
    full = ptxas.shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(ptxas.shutil, "disk_usage", lambda _: full)
    with pytest.raises(Error, match=r"No space left on device; .* TMPDIR"):
        ptxas.assemble(kernel("frobnicate.b32 %r0;"), "sm_90a")


def test_without_ptxas_the_driver_is_left_to_compile(only_path):
    assert ptxas.find_ptxas() is None
    assert ptxas.assemble(kernel(), "sm_90a") is None
    assert ptxas.identity() == "none"


def test_finds_ptxas_on_the_path_and_notices_when_it_changes(only_path):
    program = only_path / "ptxas"
    program.touch(0o755)
    assert ptxas.find_ptxas() == str(program)
    before = ptxas.identity()
    program.write_text("not a program")
    assert ptxas.identity() != before
    with pytest.raises(Error, match=r"cannot run .*ptxas"):
        ptxas.assemble(kernel(), "sm_90a")


def test_finds_the_ptxas_that_the_pathfinder_would():
    assert ptxas.find_ptxas() == cuda.pathfinder.find_nvidia_binary_utility("ptxas")


@pytest.mark.parametrize("slow", ["mlir", "cuda.pathfinder"])
def test_the_identity_imports_nothing_slow(slow):
    code = "import sys, gemmc.lowering.emit.ptxas as p; p.identity()"
    code += f"; sys.exit({slow!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
