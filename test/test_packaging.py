"""The package as it ships, the direction of its imports and the size of its folders."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.tools import EXAMPLE, ROOT

MAY_IMPORT = {
    "simulator": set(),
    # With no GPU, the runtime hands the same launches to the simulator.
    "runtime": {"simulator"},
    "dialect": {"mlir", "runtime"},
    "lowering": {"mlir", "runtime", "dialect"},
    "passes": {"mlir", "runtime", "dialect", "lowering"},
    "frontend": {"mlir", "runtime", "dialect", "lowering", "passes"},
    "tools": {"mlir", "runtime", "dialect", "lowering", "passes", "frontend"},
}
# Beside its `__init__.py`.
MOST_FILES_IN_A_FOLDER = 20


def imported_names(path):
    """All that a file imports, even inside a function or only for its annotations."""
    package = ["gemmc", *path.relative_to(ROOT).parts[:-1]]
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = [*base, node.module] if node.module else base
            names += [".".join([*module, alias.name]) for alias in node.names]
    return [name.removeprefix("gemmc.") for name in names]


def imports_of(path):
    """The source folders that a file imports, and `mlir` if it does."""
    return {name.split(".")[0] for name in imported_names(path)} & {"mlir", *MAY_IMPORT}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    allowed = {folder, *MAY_IMPORT[folder]}
    wrong = {path.name: imports_of(path) - allowed for path in (ROOT / folder).rglob("*.py")}
    assert wrong
    assert {name: folders for name, folders in wrong.items() if folders} == {}


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for folder in MAY_IMPORT
        for path in (ROOT / folder).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        # An imported name is a file, or something in one.
        found = {n if n in files else n.rpartition(".")[0] for n in imported_names(path)}
        graph[module] = found & files.keys() - {module}
    assert "runtime.kernel" in graph["runtime"]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" imports ".join(reversed(error.args[1])))


def test_no_folder_holds_more_than_a_reader_takes_in():
    crowded = {}
    for top in (*MAY_IMPORT, "bench", "docs", "examples", "test"):
        for folder, _, names in os.walk(ROOT / top):
            count = len([name for name in names if name != "__init__.py"])
            if count > MOST_FILES_IN_A_FOLDER and "__pycache__" not in folder:
                crowded[os.path.relpath(folder, ROOT)] = count
    assert crowded == {}


def test_the_runtime_and_the_simulator_load_without_mlir():
    script = "import sys; sys.modules['mlir'] = None; import gemmc.runtime, gemmc.simulator"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_only_their_adapters_import_the_optional_libraries():
    script = """if True:
        import importlib, pathlib, sys
        import gemmc
        sys.modules.update(dict.fromkeys(["torch", "jax", "cupy", "transformers", "networkx"]))
        sys.modules["jaxlib"] = None
        optional = ".torch_backend.", ".jax_backend.", ".nn."
        package = pathlib.Path(gemmc.__file__).parent
        for path in [path for folder in sys.argv[1:] for path in (package / folder).rglob("*.py")]:
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            try:
                importlib.import_module(name.removesuffix(".__init__"))
            except ImportError:
                print(next((folder for folder in optional if folder in name), name))
    """
    run = subprocess.run(
        [sys.executable, "-c", script, *MAY_IMPORT], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    adapters = {f"gemmc.runtime.arrays.{name}_arrays" for name in ("torch", "jax", "cupy")}
    adapters.add("gemmc.frontend.compile.stablehlo")
    assert set(run.stdout.split()) == {".torch_backend.", ".jax_backend.", ".nn.", *adapters}


def test_a_wheel_built_from_the_sdist_works_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    checkout, site = tmp_path / "checkout", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "build", "dist", "__pycache__", "*.egg-info")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=ignored)
    # Asked for neither, `build` makes an sdist and then a wheel from it.
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout]
    built = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert built.returncode == 0, built.stdout + built.stderr

    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    sources = {p.relative_to(checkout) for f in MAY_IMPORT for p in (checkout / f).rglob("*.py")}
    assert [path for path in sources if not (site / "gemmc" / path).is_file()] == []
    assert (site / "gemmc" / "py.typed").is_file()
    (entry_points,) = site.glob("*.dist-info/entry_points.txt")
    assert "gemm-opt = gemmc.tools.launch:gemm_opt" in entry_points.read_text()
    backends = "[torch_dynamo_backends]\ngemmc = gemmc.frontend.torch_backend:compile_graph"
    assert backends in entry_points.read_text()

    script = "from gemmc.tools import launch as m; print(m.__file__); exit(m.gemm_opt())"
    run = subprocess.run(
        [sys.executable, "-c", script, EXAMPLE, "--emit=ptx"],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])},
    )
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(str(site))
    assert ".entry gemmc_linear_gelu" in run.stdout
