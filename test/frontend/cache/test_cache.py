"""The disk cache: what its keys hold, and that no state of it gives a wrong result."""

import os
import subprocess
import sys

import numpy as np
import pytest
from support.traced import array

import gemmc
from gemmc.frontend.cache import disk, layer_plans
from gemmc.frontend.jit import kernels
from gemmc.lowering.emit import ptxas

X, W = array(8, 16), array(16, 8)
SCRIPT = """
import sys, numpy as np, gemmc
ones = np.ones((8, 16), np.float16)
y = gemmc.jit(lambda x, w: x @ w.T + 1, target="sm_80")(ones, ones)
print(np.unique(y).item(), "mlir" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("GEMMC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def run_processes(count):
    """Each one's result, and whether it imported MLIR."""
    command = [sys.executable, "-c", SCRIPT]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(count)]
    return [tuple(process.communicate()[0].split()) for process in processes]


def assert_right():
    """A new jitted function remembers nothing, so it goes to the disk."""
    layer_plans._plan.cache_clear()
    f = gemmc.jit(lambda x, w: x @ w, target="sm_80")
    np.testing.assert_array_equal(f(X, W), X.astype(np.float32) @ W.astype(np.float32))


def test_eight_processes_fill_one_cache_and_a_ninth_needs_no_mlir(folder):
    assert [result for result, _ in run_processes(8)] == ["17.0"] * 8
    assert sorted(path.suffix for path in folder.iterdir()) == [".kernel", ".plan", ".workload"]
    assert run_processes(1) == [("17.0", "False")]


def test_truncated_entries_heal(folder):
    assert_right()
    for path in folder.iterdir():
        os.truncate(path, path.stat().st_size // 2)
    assert_right()
    assert all(disk.read(path.name) for path in folder.iterdir())


@pytest.mark.parametrize("damage", ["empty", "flipped", "foreign"])
def test_a_damaged_entry_is_a_miss(folder, damage):
    disk.write("mine", b"contents")
    disk.write("other", b"contents")
    assert disk.read("mine") == b"contents"
    good = (folder / "mine").read_bytes()
    bad = {"empty": b"", "flipped": good[:-1] + b"z", "foreign": (folder / "other").read_bytes()}
    (folder / "mine").write_bytes(bad[damage])
    assert disk.read("mine") is None


def test_a_read_only_folder(folder):
    folder.mkdir(mode=0o500)
    assert_right()


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert_right()


def test_the_default_folder_is_the_users(monkeypatch, tmp_path):
    monkeypatch.delenv("GEMMC_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    disk.write("entry", b"contents")
    assert (tmp_path / "gemmc" / "entry").is_file()


def test_the_key_holds_all_that_changes_the_code(monkeypatch, folder):
    program = gemmc.jit(lambda x, w: x @ w).compile(X, W, target="sm_80").program
    monkeypatch.setattr(kernels, "_compile", lambda job: program)

    def misses(function=lambda x, w: x @ w, x=X, target="sm_80", **options):
        before = set(folder.glob("*.kernel"))
        gemmc.jit(function, target=target, **options).compile(x, W)
        return set(folder.glob("*.kernel")) != before

    assert not misses(lambda a, b: a @ b)
    assert misses(lambda x, w: x @ w + 0.0)
    assert misses(lambda x, w: x @ w + -0.0)
    assert misses(x=array(8, 17)[:, 1:])
    assert misses(target="sm_89")
    assert misses(config={"stages": 2})
    assert not misses(config={"raster": 3})
    monkeypatch.setattr(ptxas, "identity", lambda: "another ptxas")
    assert misses()
    monkeypatch.setattr(disk, "_compiler_identity", lambda: "another compiler")
    assert misses()


def test_a_layer_is_planned_once_for_each_card_model_and_preset(monkeypatch, folder):
    def planned(w=W, **options):
        layer_plans._plan.cache_clear()
        f = gemmc.jit(lambda x, w: x @ w, **options)
        return f._kernels.planned(f.specialize(X, w), "sm_90a")

    first = planned()
    with monkeypatch.context() as patch:
        patch.setattr(layer_plans, "plan_layer", None)
        assert planned() == first
    planned(array(16, 24)), planned(max_sms=8), planned(config={"stages": 2})
    planned(batch_invariant=True)
    monkeypatch.setattr(layer_plans, "correction_for", lambda target: None)
    planned()
    assert len(list(folder.glob("*.plan"))) == 6


def test_the_compilers_identity_holds_its_source_and_mlirs_version(monkeypatch, tmp_path):
    identity = disk._compiler_identity.__wrapped__
    monkeypatch.setattr(gemmc, "__file__", str(tmp_path / "__init__.py"))
    (tmp_path / "passes").mkdir()
    found = set()
    for text in ("one", "two"):
        (tmp_path / "passes" / "tiling.py").write_text(text)
        found.add(identity())
    assert disk._mlir_identity()
    monkeypatch.setattr(disk, "_mlir_identity", lambda: ["another version"])
    assert len({*found, identity()}) == 3


def test_the_entries_used_longest_ago_make_room(monkeypatch, folder):
    monkeypatch.setenv("GEMMC_CACHE_MIB", "1")
    names, contents = [disk.entry_name("kernel", i) for i in range(3)], bytes(400_000)
    for age, name in enumerate(names[:2]):
        disk.write(name, contents)
        os.utime(folder / name, (age, age))
    (folder / "tuning.json").write_bytes(contents * 3)
    os.utime(folder / "tuning.json", (0, 0))
    disk.read(names[0])
    disk.write(names[2], contents)
    assert {path.name for path in folder.iterdir()} == {names[0], names[2], "tuning.json"}
    monkeypatch.setenv("GEMMC_CACHE_MIB", "1G")
    with pytest.raises(gemmc.Error, match="GEMMC_CACHE_MIB is '1G'; it must be a whole number"):
        disk.write(names[1], contents)
