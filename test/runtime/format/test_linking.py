"""Linked programs, of kernels that need no compiler."""

import json
from dataclasses import replace

import numpy as np
import pytest
from support.kernels import tiny

from gemmc.runtime import Error, Kernel
from gemmc.runtime.format import kernel_file

X = np.arange(35, dtype=np.float32).reshape(5, 7)


def test_a_linked_program_runs_from_its_file():
    kernel = Kernel.from_bytes(Kernel(tiny.linked_axpys()).to_bytes())
    assert kernel.program == tiny.linked_axpys()
    for x in (X, X[:1], X[:0], X[::2, 1:]):
        np.testing.assert_array_equal(kernel(2, x, x + 1), tiny.linked_result(2, x, x + 1))


def test_intermediates_share_memory_once_their_readers_have_ended():
    (variant,) = tiny.linked_axpys().variants
    assert [each.name for each in variant.definitions] == ["slot0", "slot1", "kernels_offset"]
    assert [launch.module for launch in variant.launches] == [0, 1, 0, 1]


def test_a_result_may_replace_an_argument_that_its_kernel_reads_last_or_not_at_all():
    assert tiny.linked_axpys().signature.in_place == ((2, 0), (1, 0))
    y = X + 1
    Kernel(tiny.linked_axpys())(2, X, y, out=y)
    np.testing.assert_array_equal(y, tiny.linked_result(2, X, X + 1))


def test_only_a_file_of_several_modules_has_version_2():
    files = [Kernel(program).to_bytes() for program in (tiny.axpy(), tiny.linked_axpys())]
    headers = [kernel_file.HEADER.unpack_from(data) for data in files]
    assert [header[1] for header in headers] == [1, 2]
    document = json.loads(files[0][kernel_file.HEADER.size :][: headers[0][2]])
    (variant,) = document["program"]["variants"]
    assert "further" not in variant and "module" not in variant["launches"][0]


def test_a_launch_must_name_a_module_that_is_there():
    program = tiny.linked_axpys()
    with pytest.raises(Error, match="its launches and modules do not match"):
        Kernel(replace(program, variants=(replace(program.variants[0], further=()),)))
