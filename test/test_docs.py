"""The docs' examples run, their links lead somewhere, and their tables keep up with the source."""

import re
from dataclasses import fields

import pytest
from support import format_table
from support.tools import ROOT, run_tool

from gemmc.dialect import product_ops, ring_ops, tile_ops
from gemmc.dialect.atoms import ATOMS
from gemmc.dialect.config import FIELDS, SCHEDULES
from gemmc.passes.pipeline import PIPELINE

README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, *sorted(DOCS.glob("*.md"))]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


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


def test_the_readmes_example_runs():
    (example,) = code_in(README, "python")
    assert "assert_allclose" in example
    names = {}
    exec(compile(example, str(README), "exec"), names)
    assert names["y"].shape == (100, 192)


def test_the_architectures_example_compiles_by_its_command():
    page = DOCS / "architecture.md"
    tool, _, *options = code_in(page, "sh")[0].split()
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
    ops = {
        value.OPERATION_NAME
        for module in (tile_ops, product_ops, ring_ops)
        for value in vars(module).values()
        if getattr(value, "OPERATION_NAME", None)
    }
    names = {*options, *FIELDS, *SCHEDULES, *(atom.name for atom in ATOMS), *ops}
    text = prose_of(DOCS / "passes.md")
    assert sorted(name for name in names if f"| `{name}` |" not in text) == []


def test_the_table_of_types_by_targets_is_current():
    page = format_table.PAGE.read_text()
    assert page == format_table.regenerated(page), f"it is stale; run: {format_table.COMMAND}"
