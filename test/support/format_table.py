"""The table of types by targets in docs/reference/formats.md, from the atoms and the planner."""

from support.tools import ROOT, with_table

from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan.workload import Access, Contraction, K, M, N, Product, Sizes, Workload
from gemmc.passes.planning import best_candidate

PAGE = ROOT / "docs" / "reference" / "formats.md"
COMMAND = "PYTHONPATH=test .venv/bin/python -m support.format_table"

# These fields have no say in the instruction, and presetting them saves most of the search.
NARROW_SEARCH = {"warps": 4, "stages": 2, "cluster": (1, 1), "split_k": 1}

ROWS = [
    ("f16", "f16", Product()),
    ("f16", "f16", Product(acc="f16")),
    ("bf16", "bf16", Product()),
    ("f16", "bf16", Product()),
    ("f32", "f32", Product()),
    ("f32", "f32", Product(precision="tf32")),
    ("f64", "f64", Product("f64")),
    ("e4m3", "e5m2", Product()),
    ("e4m3", "e5m2", Product(acc="f16")),
    ("e2m1", "e2m1", Product()),
    ("u8", "i8", Product("i32")),
    ("i4", "u4", Product("i32")),
    ("i8", "u4", Product("i32")),
    ("b1", "b1", Product("i32", op="and_popc")),
    ("b1", "b1", Product("i32", op="xor_popc")),
    *(("bf16", narrow, Product()) for narrow in ("e4m3", "i8", "i4", "e2m1")),
    ("f16", "u4", Product()),
    *(("e4m3", other, Product()) for other in ("i4", "e2m1", "i8")),
    ("i8", "f32", Product()),
]


def _label(lhs, rhs, product):
    options = {name: getattr(product, name) for name in ("op", "acc", "precision")}
    return ", ".join([f"{lhs} x {rhs}", *(f'`{k}="{v}"`' for k, v in options.items() if v)])


def _cell(lhs, rhs, product, target):
    result = Access(product.dtype, (M, N))
    contraction = Contraction(Access(lhs, (M, K)), Access(rhs, (N, K)))
    workload = Workload((contraction,), (), (result,), product=product)
    schedule = {"schedule": "cooperative" if target.has_register_trading else "multistage"}
    candidate = best_candidate(workload, Sizes(), target, NARROW_SEARCH | schedule)
    recipe = candidate.recipe
    paths = recipe.paths[::-1] if candidate.config.swap_ab else recipe.paths
    types = dict.fromkeys("tf32" if p.dtype == "f32" else p.dtype for p in paths if p.converted)
    if recipe.terms > 1:
        how = f"to tf32, {recipe.terms} terms"
    elif recipe.counts_bits:
        how = "from `and`"
    else:
        how = f"to {' x '.join(types)}" if types else "native"
    if candidate.atom.by_planes:
        how = "to u8" if how == "native" else f"{how}, to u8"
    return how if candidate.atom.family == "mma" else f"{how}, `{candidate.atom.family}`"


def table():
    """Targets that agree in every cell share a column."""
    columns = {tuple(_label(*row) for row in ROWS): ["Product"]}
    for name, target in TARGETS.items():
        columns.setdefault(tuple(_cell(*row, target) for row in ROWS), []).append(name)
    rows = [map(", ".join, columns.values()), ["---"] * len(columns), *zip(*columns, strict=True)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def regenerated():
    """The text of the page, with today's table."""
    return {PAGE: with_table(PAGE, COMMAND, table())}


if __name__ == "__main__":
    PAGE.write_text(regenerated()[PAGE])
