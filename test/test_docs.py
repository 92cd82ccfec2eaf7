"""The docs' examples run, their links lead somewhere, and their tables keep up with the source."""

import importlib
import re
import shlex
from dataclasses import fields
from functools import reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mlir import ir
from mlir.passmanager import PassManager
from support import format_table, op_tables
from support.tools import ROOT

import gemmc
from gemmc.dialect.hardware.atoms import ATOMS
from gemmc.dialect.plan.config import FIELDS, SCHEDULES
from gemmc.passes.pipeline import PIPELINE
from gemmc.passes.planning import row_class
from gemmc.runtime.weights import Encoding, interleaved_order
from gemmc.tools import gemm_opt, gemm_run
from gemmc.tools.profile.cli.options import parse_options
from gemmc.tools.profile.plan.sweep import Sweep

README = ROOT / "README.md"
GUIDE, REFERENCE, INTERNALS = (ROOT / "docs" / name for name in ("guide", "reference", "internals"))
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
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


def without_names(ir_text):
    return re.sub(r"%\w+|\s", "", ir_text)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def assert_is_the_reference(found, function, *arguments):
    expected = function.reference(*arguments)
    pairs = zip(found, expected, strict=True) if isinstance(found, tuple) else [(found, expected)]
    for pair in pairs:
        assert_close(*(array.astype(float) for array in pair))


@pytest.fixture(autouse=True)
def _in_a_readers_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "linear.mlir").write_text(code_in(GUIDE / "8-mlir.md", "mlir")[0])


@pytest.fixture(scope="module")
def after_the_first_page():
    """Runs a later page of the guide, and gives its variables."""
    first = run_snippets(GUIDE / "1-first-kernel.md")
    return lambda *pages: SimpleNamespace(
        **reduce(lambda names, page: run_snippets(GUIDE / page, **names), pages, first)
    )


def test_the_readmes_example_runs():
    assert "assert_allclose" in code_in(README, "python")[0]
    assert run_snippets(README)["y"].shape == (100, 192)


def test_the_guide_takes_fifteen_minutes():
    assert sum(len(page.read_text().split()) for page in GUIDE.iterdir()) <= 3000


def test_the_guides_first_kernel(after_the_first_page):
    page = after_the_first_page()
    assert_close(page.d, 0.5 * page.x.astype(float) @ page.w.T + page.y)


def test_the_guides_epilogues(after_the_first_page):
    page = after_the_first_page("2-epilogues.md")
    assert_is_the_reference(page.before_gelu, page.linear, page.x, page.w, page.bias)
    assert_is_the_reference(page.gated, page.swiglu, page.x, page.w)
    assert_is_the_reference((page.y, page.norms), page.row_norms, page.x, page.w)


def test_the_guides_quantisation(after_the_first_page):
    page = after_the_first_page("3-quantisation.md")
    assert_is_the_reference(page.y, page.linear, page.x, page.weight, page.bias)
    assert_is_the_reference(page.sparse_y, page.linear, page.x, page.pruned, page.bias)
    assert_is_the_reference(page.z, page.int4_linear, page.x, page.packed, page.scales)
    expected = np.maximum(page.x8.astype(float) @ page.w8.astype(float).T, 0)
    np.testing.assert_allclose(page.h8.astype(float) * page.h_scales, expected, 2**-4, 1e-2)


def test_the_guides_experts(after_the_first_page):
    page = after_the_first_page("4-experts.md")
    assert_close(page.y[5:14], page.x[5:14].astype(float) @ page.stacked[2].T + page.biases[2])
    assert not page.y[14:].any()
    assert_is_the_reference(page.mixed, page.layer, page.x, page.stacked, page.down, *page.routing)
    for result, problem in zip(page.results, page.problems, strict=True):
        assert_is_the_reference(result, page.linear, *problem)


def test_the_guides_speed_and_shipping(after_the_first_page, capsys):
    page = after_the_first_page("6-speed.md", "7-shipping.md")
    assert "'tile': (64, 64, 64)" in capsys.readouterr().out
    assert_is_the_reference(page.y, page.linear, page.x[:5], page.w, page.bias)
    called = re.findall(r"gemmc_\w+", code_in(GUIDE / "7-shipping.md", "c")[0])
    assert [name for name in called if name not in Path("linear.h").read_text()] == []


def test_the_snippet_on_embedding_runs():
    context = ir.Context()
    module = ir.Module.parse(re.sub(r"@\w+", "@main", LINALG_EXAMPLE.read_text()), context)
    given = {"context": context, "module": module, "PassManager": PassManager}
    (launch,) = run_snippets(REFERENCE / "embedding.md", **given)["launches"]
    assert launch.entry == "gemmc_main_gemm0"


def test_the_snippet_on_the_simulator_runs():
    assert (run_snippets(REFERENCE / "simulator.md", ptx=FILL)["data"] == 1).all()


def test_the_python_in_the_internals_is_quoted_from_the_source():
    sources = "".join(path.read_text() for path in (ROOT / "python" / "gemmc").glob("*/**/*.py"))
    quotations = [code for page in INTERNALS.iterdir() for code in code_in(page, "python")]
    assert quotations
    assert [code for code in quotations if code not in sources] == []


def test_every_other_page_with_python_has_a_test():
    here = {"README", "1-first-kernel", "2-epilogues", "3-quantisation", "4-experts", "6-speed"}
    here |= {"7-shipping", "embedding", "simulator"}
    beside_their_libraries = {"5-pytorch", "9-training", "arrays", "linalg", "models"}
    found = {page.stem for page in PAGES if page.parent != INTERNALS and code_in(page, "python")}
    assert found == here | beside_their_libraries


@pytest.mark.parametrize(
    "page",
    [GUIDE / "8-mlir.md", REFERENCE / "tools.md", REFERENCE / "passes.md"],
    ids=lambda page: page.name,
)
def test_the_commands_succeed(page):
    tools = {"gemm-opt": gemm_opt.run, "gemm-run": gemm_run.run}
    commands = [command for command in commands_in(page) if command[0] in tools]
    assert commands
    for tool, *options in commands:
        assert tools[tool](options) == 0, options


def test_the_profilers_commands_are_valid():
    """Its sweeps are sized for a GPU, so they are only enumerated."""
    commands = [
        words for page in PAGES for words in commands_in(page) if words[0] == "gemm-profile"
    ]
    assert commands
    for _, *options in commands:
        assert Sweep(parse_options(options)).count > 0


def test_the_examples_listings_are_what_its_command_prints(capfd):
    page = INTERNALS / "example.md"
    ((_, *options),) = commands_in(page)
    assert gemm_opt.run(options) == 0
    dumps = capfd.readouterr().err.split("IR Dump After ")
    levels = "gemm-tile", "gemm-specialize-warps", "convert-gemm-to-nvvm"
    for level, listing in zip(levels, code_in(page, "mlir"), strict=True):
        (dump,) = (without_names(dump) for dump in dumps if dump.split()[:1] == [level])
        for piece in filter(None, map(without_names, re.split(r"\.\.\.|//.*|\n", listing))):
            _, found, dump = dump.partition(piece)
            assert found, piece


def test_the_files_that_the_docs_name_exist():
    paths = {path for page in PAGES for path in re.findall(r"`([a-z]+/[\w/.-]*)`", prose_of(page))}
    assert len(paths) > 30
    assert sorted(path for path in paths if not (ROOT / path).exists()) == []


def test_relative_links_resolve():
    pages = [*PAGES, ROOT / "CHANGELOG.md"]
    links = [(link, page) for page in pages for link in links_in(page)]
    assert [f"{page.name}: {link}" for link, page in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= set(links_in(README))


def test_every_pass_is_listed_in_order():
    rows = re.findall(
        r"^\| `((?:convert-)?gemm-[\w-]+)` \|", prose_of(REFERENCE / "passes.md"), re.M
    )
    assert rows == [each.name for each in PIPELINE]


def test_every_option_config_field_schedule_and_atom_is_listed():
    options = {field.name for each in PIPELINE for field in fields(each)}
    names = {*options, *FIELDS, *SCHEDULES, *(atom.name for atom in ATOMS)}
    text = prose_of(REFERENCE / "passes.md") + prose_of(REFERENCE / "config.md")
    assert sorted(name for name in names if f"| `{name}` |" not in text) == []


def test_the_public_names_are_those_that_the_modules_export():
    table = prose_of(REFERENCE / "python.md").partition("## Public names")[2].partition("\n## ")[0]
    listed, module = {}, None
    for first, names in re.findall(r"^\| (?:`([\w.]+)` )?\| (`.*?) \|", table, re.M):
        module = first or module
        listed.setdefault(module, set()).update(re.findall(r"`(\w+)`", names))
    listed["gemmc"].add("runtime")
    del listed["gemmc.frontend.torch_backend"], listed["gemmc.nn"]  # They need PyTorch.
    for module, names in listed.items():
        assert [name for name in names if not hasattr(importlib.import_module(module), name)] == []
    for module in ("gemmc", "gemmc.runtime", "gemmc.runtime.c_header", "gemmc.simulator"):
        assert listed[module] == set(importlib.import_module(module).__all__)


def test_the_classes_of_m_are_current():
    rows = re.findall(
        r"^\| (?:M up to|Classes) \| (.*) \|$", prose_of(REFERENCE / "config.md"), re.M
    )
    classes = []
    for limit, cell in zip(*(row.split(" | ") for row in rows), strict=True):
        numbers = list(map(int, re.findall(r"\d+", cell)))
        if cell.startswith("every"):
            numbers = range(classes[-1] + numbers[0], int(limit) + 1, numbers[0])
        elif cell == "powers of two":
            numbers = [2 * classes[-1], 4 * classes[-1]]
        classes += numbers
    assert classes == sorted(set(map(row_class, range(1, 2**18))))


def test_the_formats_of_weights_are_current():
    words = (", ".join(map(str, interleaved_order(name)[:8])) for name in ("u4", "nf4"))
    assert f"| 0 | {' | '.join(words)} |" in prose_of(REFERENCE / "dialect.md")
    for encoding in (Encoding("u4", (1, 128), None, True), Encoding("e4m3", (128, 128), 0)):
        assert f"`{encoding}`" in prose_of(REFERENCE / "kernel-file.md")


@pytest.mark.parametrize("tables", [format_table, op_tables], ids=["types", "ops"])
def test_the_generated_tables_are_current(tables):
    for page, text in tables.regenerated().items():
        assert page.read_text() == text, f"{page.name} is stale; run: {tables.COMMAND}"
