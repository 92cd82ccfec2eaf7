"""The docs' examples run, their links lead somewhere, and their tables keep up with the source."""

import importlib
import pkgutil
import re
import shlex
import shutil
from dataclasses import fields

import numpy as np
import pytest
from mlir import ir
from mlir.passmanager import PassManager
from support import format_table
from support.tools import ROOT, run_tool

import gemmc
from gemmc import dialect
from gemmc.dialect.hardware.atoms import ATOMS
from gemmc.dialect.plan.config import FIELDS, SCHEDULES
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.planning import row_class
from gemmc.runtime.weights import INTERLEAVED_ORDER, Encoding
from gemmc.tools import gemm_opt, gemm_run
from gemmc.tools.profile.cli.parse import parse_options
from gemmc.tools.profile.plan.sweep import Sweep

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
LINALG_EXAMPLE = ROOT / "examples" / "linear_relu_linalg.mlir"

FILL = """
.version 8.0
.target sm_80
.address_size 64
.visible .entry fill(.param .u64 data) {
  .reg .b32 %r<2>;
  .reg .b64 %rd<2>;
  ld.param.u64 %rd0, [data];
  mov.u32 %r0, %ctaid.x;
  mov.u32 %r1, %tid.x;
  mad.lo.u32 %r0, %r0, 128, %r1;
  mad.wide.u32 %rd1, %r0, 4, %rd0;
  st.global.u32 [%rd1], 0x3F800000;
  ret;
}
"""


def code_in(page, language):
    return [code for tag, code in CODE_BLOCK.findall(page.read_text()) if tag == language]


def prose_of(page):
    return CODE_BLOCK.sub("", page.read_text())


def links_in(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", prose_of(page))
    return [target for target in targets if "://" not in target]


def anchors_of(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def commands_in(page):
    """Those of our own tools, each as its words."""
    lines = "".join(code_in(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith("gemm-")]


def run_snippets(page, **given):
    """In order, as a reader would type them. `given` is what the page takes for granted."""
    names = {"gemmc": gemmc, **given}
    for snippet in code_in(page, "python"):
        exec(compile(snippet, str(page), "exec"), names)
    return names


def halves(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float16)


def words(*shape):
    return np.random.default_rng(shape).integers(-(2**31), 2**31, shape, np.int32)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def assert_gives_its_reference(function, *arguments):
    assert_close(function(*arguments), function.reference(*arguments))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def layer():
    """With every choice preset, one kernel serves any M."""
    config = {"atom": "wgmma", "tile": (64, 32, 64), "warps": 4, "stages": 2, "cluster": (1, 1)}
    config |= {"schedule": "cooperative", "split_k": 1, "swap_ab": False, "raster": 1}
    linear = gemmc.jit(lambda x, w, bias: x @ w.T + bias, config=config)
    return {"linear": linear, "x": halves(16, 64), "w": halves(32, 64), "bias": halves(32)}


def test_the_readmes_example_runs():
    assert "assert_allclose" in code_in(README, "python")[0]
    assert run_snippets(README)["y"].shape == (100, 192)


def test_the_snippets_on_python_run():
    x, w = halves(16, 64), halves(32, 64)
    checkpoint = {"qweight": words(8, 32), "qzeros": words(1, 4) & 0x77777777}
    checkpoint["scales"] = halves(1, 32) / 8
    names = run_snippets(DOCS / "python.md", a=x, b=w.T, **checkpoint)
    assert_close(names["d"], x.astype(float) @ w.T)
    assert_close(names["y"], names["linear"].reference(names["x"], names["weight"], names["bias"]))
    assert_gives_its_reference(names["int4_linear"], x, words(32, 8))
    assert_gives_its_reference(names["scaled_linear"], x, words(32, 16).view("i1"), halves(32, 1))
    assert_gives_its_reference(names["rms_norm"], x, w)
    ends = np.array([5, 14], np.int32)
    assert_gives_its_reference(names["experts"], x, halves(2, 32, 64), halves(2, 32), ends)


def test_the_snippet_on_epilogues_runs():
    windows = run_snippets(DOCS / "epilogues.md")["windows"]
    assert_gives_its_reference(windows, halves(16, 64), halves(32, 64), halves(8, 16))


def test_the_snippets_on_calls_run(layer):
    problems = [(halves(m, 64), halves(n, 64), halves(n)) for m, n in [(3, 8), (70, 16), (9, 40)]]
    given = {
        f"{name}{index}": array
        for index, problem in enumerate(problems)
        for name, array in zip(("x", "w", "bias"), problem, strict=True)
    }
    results = run_snippets(DOCS / "calls.md", **layer, **given)["ys"]
    for result, problem in zip(results, problems, strict=True):
        assert_close(result, layer["linear"].reference(*problem))


def test_the_snippet_on_the_runtime_runs(layer):
    linear, *arguments = layer.values()
    linear.compile(*arguments).save("linear.gemm")
    assert_close(run_snippets(DOCS / "runtime.md", **layer)["y"], linear.reference(*arguments))


def test_the_snippet_on_embedding_runs():
    context = ir.Context()
    module = ir.Module.parse(re.sub(r"@\w+", "@main", LINALG_EXAMPLE.read_text()), context)
    given = {"context": context, "module": module, "PassManager": PassManager}
    (launch,) = run_snippets(DOCS / "embedding.md", **given)["launches"]
    assert launch.entry == "gemmc_main_gemm0"


def test_the_snippets_on_the_simulator_run():
    """The second is a quotation from its source."""
    given = {"Decoder": object, "Run": object, "ptx": FILL}
    given["handles"] = lambda opcode: lambda handler: handler
    assert (run_snippets(DOCS / "simulator.md", **given)["data"] == 1).all()
    sources = "".join(path.read_text() for path in (ROOT / "simulator").rglob("*.py"))
    assert code_in(DOCS / "simulator.md", "python")[1] in sources


def test_every_page_with_python_has_a_test():
    here = {"README", "python", "epilogues", "calls", "runtime", "embedding", "simulator"}
    beside_their_libraries = {"pytorch", "arrays"}
    assert {page.stem for page in PAGES if code_in(page, "python")} == here | beside_their_libraries


@pytest.mark.parametrize(
    "name",
    [
        "tools.md",
        "passes.md",
        "linalg.md",
        pytest.param("embedding.md", marks=pytest.mark.thorough),
    ],
)
def test_the_commands_succeed(name, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    # A small tile compiles quickly.
    config = "attributes {gemm.config = {tile = array<i64: 64, 32, 64>}} {\n"
    (tmp_path / "in.mlir").write_text(
        code_in(DOCS / "dialect.md", "mlir")[0].replace("{\n", config)
    )
    shutil.copy(LINALG_EXAMPLE, "model.mlir")
    tools = {"gemm-opt": gemm_opt.run, "gemm-run": gemm_run.run}
    commands = [command for command in commands_in(DOCS / name) if command[0] in tools]
    assert commands
    for tool, *options in commands:
        assert tools[tool](options) == 0, options


def test_the_profilers_commands_are_valid(tmp_path):
    """Its sweeps are sized for a GPU, so they are only enumerated."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = [
        words for page in PAGES for words in commands_in(page) if words[0] == "gemm-profile"
    ]
    assert commands
    for _, *options in commands:
        assert Sweep(parse_options(options)).count > 0


def test_the_architectures_example_compiles_by_its_command():
    page = DOCS / "architecture.md"
    ((tool, _, *options),) = commands_in(page)
    run = run_tool(tool, *options, stdin=code_in(page, "mlir")[0])
    assert run.returncode == 0, run.stderr
    shown = set(re.findall(r"\b(?:gemm|nvvm)\.[\w.]+", "".join(code_in(page, "mlir"))))
    assert sorted(name for name in shown if name not in run.stderr) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert [link for link in links_in(page) if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links_in(README))


def test_every_pass_is_listed_in_order():
    rows = re.findall(r"^\| `((?:convert-)?gemm-[\w-]+)` \|", prose_of(DOCS / "passes.md"), re.M)
    assert rows == [each.name for each in PIPELINE]


def test_every_option_config_field_schedule_atom_and_op_is_listed():
    options = {field.name for each in PIPELINE for field in fields(each)}
    modules = [each.name for each in pkgutil.iter_modules(dialect.__path__) if "_ops" in each.name]
    ops = {
        value.OPERATION_NAME
        for module in modules
        for value in vars(importlib.import_module(f"gemmc.dialect.{module}")).values()
        if getattr(value, "OPERATION_NAME", "").startswith("gemm.")
    }
    ops -= set(re.findall(r"^\| `(gemm\.\w+)\(", prose_of(DOCS / "dialect.md"), re.M))
    names = {*options, *FIELDS, *SCHEDULES, *(atom.name for atom in ATOMS), *ops}
    text = prose_of(DOCS / "passes.md")
    assert sorted(name for name in names if f"| `{name}` |" not in text) == []


def test_the_public_names_are_those_that_the_modules_export():
    table = prose_of(DOCS / "python.md").partition("## Public names")[2].partition("\n## ")[0]
    listed, module = {}, None
    for first, names in re.findall(r"^\| (?:`([\w.]+)` )?\| (`.*?) \|", table, re.M):
        module = first or module
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    listed["gemmc"].add("runtime")
    del listed["gemmc.frontend.torch_backend"]  # It needs PyTorch.
    for module, names in listed.items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
    for module in ("gemmc", "gemmc.runtime", "gemmc.runtime.c_header", "gemmc.simulator"):
        assert listed[module] == set(importlib.import_module(module).__all__)


def test_the_classes_of_m_are_current():
    rows = re.findall(r"^\| (?:M up to|Classes) \| (.*) \|$", prose_of(DOCS / "passes.md"), re.M)
    classes = []
    for limit, cell in zip(*(row.split(" | ") for row in rows), strict=True):
        numbers = list(map(int, re.findall(r"\d+", cell)))
        if cell.startswith("every"):
            numbers = range(classes[-1] + numbers[0], int(limit) + 1, numbers[0])
        elif cell == "powers of two":
            numbers = [2 * classes[-1], 4 * classes[-1]]
        classes += numbers
    assert classes == sorted(set(map(row_class, range(1, 2**16))))


def test_the_formats_of_weights_are_current():
    first_word = ", ".join(map(str, INTERLEAVED_ORDER[:8]))
    assert f"| 0 | {first_word} |" in prose_of(DOCS / "dialect.md")
    for encoding in (Encoding("u4", (1, 128), None, True), Encoding("e4m3", (128, 128), 0)):
        assert f"`{encoding}`" in prose_of(DOCS / "runtime.md")


def test_the_table_of_types_by_targets_is_current():
    page = format_table.PAGE.read_text()
    assert page == format_table.regenerated(page), f"it is stale; run: {format_table.COMMAND}"
