import contextlib
import hashlib
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import tiny

from gemmc.runtime import Error, Kernel, load
from gemmc.runtime.devices import simulated
from gemmc.runtime.format.kernel_file import HEADER, MAGIC, MAX_BYTES
from gemmc.runtime.format.validation import has_table

PROGRAM = tiny.axpy(tiny.axpy_twice().variants[0], tiny.axpy_variant(cubin=b"\x7fELF\xff"))
FILE = Kernel(PROGRAM, max_sms=7).to_bytes()
X = np.ones((3, 4), np.float32)
quick = settings(max_examples=300, derandomize=True, deadline=None)


def sealed(text, blobs=b""):
    return HEADER.pack(MAGIC, 1, len(text), len(blobs), hashlib.sha256(text + blobs).digest()) + (
        text + blobs
    )


def opened(data):
    end = HEADER.size + HEADER.unpack_from(data)[2]
    return data[HEADER.size : end], data[end:]


@pytest.mark.parametrize("program", [PROGRAM, tiny.tma_copy()], ids=lambda program: program.name)
def test_round_trip(tmp_path, program):
    kernel = Kernel(program, max_sms=7)
    kernel.save(tmp_path / "k.gemm")
    for copy in (load(tmp_path / "k.gemm"), pickle.loads(pickle.dumps(kernel))):
        assert (copy.program, copy.max_sms) == (program, 7)


def test_a_version_1_file_still_runs():
    kernel = load(Path(__file__).with_name("axpy_twice_v1.gemm"))
    assert (kernel.name, kernel.config["tile"], kernel.cubin) == ("axpy", (1, 32), None)
    assert (kernel(2, X, X) == 7).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"func.func @f() {}", "not a gemmc kernel file"),
        (FILE[:5], "truncated"),
        (FILE.replace(b"\r\n", b"\n"), "change of line endings or encoding"),
        (FILE.decode("latin-1").encode("utf-8-sig"), "change of line endings or encoding"),
        (FILE[:-1], f"truncated: it has {len(FILE) - 1} bytes and should have {len(FILE)}"),
        (FILE + b"\n", "damaged"),
        (FILE[:-1] + b"?", "checksum does not match"),
        (FILE[:8] + b"\3" + FILE[9:], "format version 3, and this gemmc reads versions 1 to 2"),
        (sealed(b"[" * 100_000), "damaged"),
        (sealed(b'{"max_sms": null}'), "missing or unknown field 'program'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, data, message):
    (tmp_path / "k.gemm").write_bytes(data)
    with pytest.raises(Error, match=rf"k\.gemm: .*{message}"):
        load(tmp_path / "k.gemm")


def test_a_variant_that_would_leave_its_results_unwritten_is_refused():
    text, blobs = opened(FILE)
    document = json.loads(text)
    document["program"]["variants"][0]["launches"] = []
    with pytest.raises(Error, match="a variant has no launch"):
        Kernel.from_bytes(sealed(json.dumps(document).encode(), blobs))


def test_unreadable_paths(tmp_path):
    with (tmp_path / "vast").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    for name, message in [("missing", "No such file"), ("", "directory"), ("vast", "256 MiB")]:
        with pytest.raises(Error, match=message):
            load(tmp_path / name)
    with pytest.raises(Error, match="expected a file's path, found int"):
        load(0)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(*args):
        raise OSError(28, "No space left on device")

    (tmp_path / "k.gemm").write_bytes(b"old")
    monkeypatch.setattr(os, "replace", disk_full)
    with pytest.raises(Error, match="cannot write it: No space left"):
        Kernel(PROGRAM).save(tmp_path / "k.gemm")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o750])
@pytest.mark.parametrize("name", ["k.gemm", "link"])
def test_a_save_keeps_the_mode_the_owner_and_the_links_to_a_file(name, mode, tmp_path):
    path, link = tmp_path / "k.gemm", tmp_path / "link"
    path.write_bytes(b"old")
    path.chmod(mode)
    link.symlink_to("k.gemm")
    if os.geteuid() == 0:
        os.chown(path, 12, 34)
    before = path.stat()
    Kernel(PROGRAM).save(tmp_path / name)
    after = path.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, *before[4:6])
    assert link.is_symlink() and path.read_bytes() == Kernel(PROGRAM).to_bytes()


def test_a_new_file_has_the_usual_mode(tmp_path):
    (tmp_path / "usual").write_bytes(b"")
    Kernel(PROGRAM).save(tmp_path / "k.gemm")
    assert (tmp_path / "k.gemm").stat().st_mode == (tmp_path / "usual").stat().st_mode


@quick
@given(st.integers(0, len(FILE) - 1), st.integers(0, 8), st.binary(max_size=8))
def test_any_damage_is_noticed(start, length, replacement):
    damaged = FILE[:start] + replacement + FILE[start + length :]
    if damaged != FILE:
        with pytest.raises(Error):
            Kernel.from_bytes(damaged)


def load_and_call(data):
    """Everything up to the launch: with a changed grid, that might take hours."""
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Error):
        patch.setenv("GEMMC_DEVICE", "simulator")
        patch.setattr(simulated._SimulatedCall, "run", lambda *args: None)
        kernel = Kernel.from_bytes(data)
        assert Kernel.from_bytes(kernel.to_bytes()).program.signature == kernel.program.signature
        arguments = (X, X) if kernel.name == "tma_copy" else (2, X, X)
        if has_table(kernel.program):
            kernel.grouped([arguments, arguments])
        else:
            kernel(*arguments)


def slots(node):
    """Every (container, key) in a JSON document."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from slots(node[key])


OTHERS = tiny.tma_copy(), tiny.axpy_table(), tiny.axpy_by_rows()
FILES = st.sampled_from([FILE, *(Kernel(program).to_bytes() for program in OTHERS)])
WORDS = ["0", "-1", "1 // 0", "M", "arg0", "workspace", "f16", "scalar", "{arg9.x}", "\ud800"]
JSON = st.recursive(
    st.sampled_from([None, True, -1, 0, 1, 2, 2**70, 0.5, str(2**63), *WORDS])
    | st.text(max_size=4),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.just("kind"), items),
    max_leaves=3,
)


@quick
@given(FILES, st.integers(0, 1000), JSON, st.booleans())
def test_a_changed_field_under_a_good_checksum_raises_nothing_but_error(file, index, value, drop):
    text, blobs = opened(file)
    document = json.loads(text)
    every_slot = list(slots(document))
    container, key = every_slot[index % len(every_slot)]
    container[key] = value
    if drop:
        del container[key]
    load_and_call(sealed(json.dumps(document).encode(), blobs))


@quick
@given(FILES, st.integers(0, 10_000), st.binary(max_size=2) | st.sampled_from([b"0", b"9", b"-"]))
def test_changed_text_under_a_good_checksum_raises_nothing_but_error(file, index, replacement):
    text, blobs = opened(file)
    index %= len(text)
    load_and_call(sealed(text[:index] + replacement + text[index + 1 :], blobs))


@quick
@given(FILES, st.integers(0, 10_000), st.integers(0, 4), st.binary(max_size=1))
def test_changed_ptx_under_a_good_checksum_raises_nothing_but_error(file, index, length, filler):
    text, blobs = opened(file)
    index %= len(blobs) - length
    load_and_call(sealed(text, blobs[:index] + filler.ljust(1) * length + blobs[index + length :]))
