"""The list of checks gives the same verdicts and values evaluated, as Python and as C."""

import collections
import ctypes
import itertools
import random
from dataclasses import dataclass, replace

import pytest
from support.kernels import tiny
from support.kernels.c_programs import library

from gemmc.runtime import Error, Kernel, arrays
from gemmc.runtime.arrays import ArrayView, view_of
from gemmc.runtime.arrays.layout import fold
from gemmc.runtime.c_header import c_header
from gemmc.runtime.call.argument_checks import Checker
from gemmc.runtime.call.fast_path import CallRecord, Shortcuts
from gemmc.runtime.format.description import Launch
from gemmc.runtime.views import Accessors

AXES = [
    *(((0,), (1,)), ((1,), (0,)), ((0,), (1,), (2,)), ((0, 1), (2,)), ((0, 1, 2), (3,))),
    *(((0,), (1, 2)), ((0,), (2,)), ((), (0,)), ()),
]
NEW_ADDRESS = 1 << 20
# What each kind of refusal says in Python, and in C.
REASONS = {
    "but its axis": "must have the shape",
    "stride order": "stride order",
    "its elements overlap": "its elements overlap",
    "overlaps x": "overlaps x",
    "the very same view": "the very same view",
}
C_JUDGE = """
const char *judge_NAME(const int64_t *numbers, int64_t *found) {
  gemmc_tensor t[3];
  gemmc_value values[4];
  gemmc_call call = {values, 0, 0, 0, 0, {CUDA_SUCCESS, NULL}, 0, {0}};
  for (int i = 0; i < 3; ++i, numbers += 1 + 2 * RANK) {
    t[i] = gemmc_dense((CUdeviceptr)numbers[0], RANK, numbers + 1);
    for (int axis = 0; axis < RANK; ++axis) t[i].strides[axis] = numbers[1 + RANK + axis];
  }
  gemmc_NAME_read(&call, 1, t[0], t[1], t[2]);
  if (!call.status.code) gemmc_NAME_check_overlaps(&call, 1, t[0], t[1], t[2]);
  if (call.status.code) return call.status.message;
  for (int i = 1; i < 4; ++i) *found++ = values[i].address;
  for (int i = 1; i < 4; ++i) {
    for (int axis = 0; axis < AXES; ++axis) *found++ = values[i].size[axis];
    for (int axis = 0; axis < AXES; ++axis) *found++ = values[i].stride[axis];
  }
  return NULL;
}
"""


@dataclass
class Tensor:
    """An f32 array on a GPU that has no memory, and reads like PyTorch's."""

    shape: tuple
    strides: tuple
    address: int
    dtype, device = "f32", 0

    def stride(self):
        return self.strides

    def data_ptr(self):
        return self.address


class Tensors:
    plain_types = frozenset({Tensor})
    accessors = Accessors("{0}.device", "{0}.stride()", "{0}.data_ptr()")

    def view(self, x):
        return ArrayView("f32", x.shape, x.strides, 0 if 0 in x.shape else x.address, 0, x, self)

    def allocator(self, dtype):
        return lambda shape, strides, _: Tensor(shape, strides, NEW_ADDRESS)

    def mark_written(self, x):
        pass


class FastPath:
    """The function that is written for a checker, with a launcher that launches nothing."""

    ordinal = 0

    def __init__(self, checker, example, outs):
        shortcuts = Shortcuts()
        shortcuts.learn(CallRecord(checker, lambda _: self, range(3), example, outs))
        (self._call,) = shortcuts.recent

    def run(self, values, library, stream):
        self._values = values[1:]
        return True

    def __call__(self, x, y, outs):
        """The result and the values to launch with, or None."""
        result = self._call((1.0, x, y), outs, None)
        return result and (result, self._values)


@pytest.fixture(autouse=True)
def _tensors(monkeypatch):
    monkeypatch.setitem(arrays._libraries, Tensor, Tensors())


def rank_of(axes):
    return max(itertools.chain(*axes), default=-1) + 1


def program(axes):
    variant = tiny.axpy_variant(launches=(Launch("axpy", "1", 32, 1, 0, ()),))
    return tiny.axpy(variant, axes=axes, shape=tuple("ABCD"[: rank_of(axes)]))


@pytest.fixture(scope="module")
def c_judges(tmp_path_factory):
    source = ""
    for number, axes in enumerate(AXES):
        judge = C_JUDGE.replace("RANK", str(rank_of(axes))).replace("AXES", str(len(axes)))
        source += c_header(Kernel(program(axes)), name=f"k{number}")
        source += judge.replace("NAME", f"k{number}")
    return library(tmp_path_factory.mktemp("judges"), source)


def judged_in_c(c_judges, axes, tensors):
    judge = getattr(c_judges, f"judge_k{AXES.index(axes)}")
    judge.restype = ctypes.c_char_p
    numbers = [n for x in tensors for n in (x.address, *x.shape, *x.strides)]
    found = (ctypes.c_int64 * (3 + 6 * len(axes)))()
    refusal = judge((ctypes.c_int64 * len(numbers))(*numbers), found)
    return refusal.decode() if refusal else tuple(found)


def evaluated(checker, tensors):
    """The values to launch with, or the refusal."""
    views = list(map(view_of, tensors))
    try:
        plan = checker.plan(views)
        checker.check_overlaps(plan, views)
    except Error as error:
        return str(error)
    return (*(view.address for view in views), *plan.geometry.values())


def random_tensor(rng, shape, axes):
    """Often dense in the kernel's order, or nearly so, and otherwise anything."""
    order = list(dict.fromkeys([*itertools.chain(*axes), *range(len(shape))]))
    if rng.random() < 0.1:
        rng.shuffle(order)
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step if rng.random() < 0.93 else rng.randrange(-2, 8)
        step = max(strides[axis], 1) * shape[axis] + rng.choice([0] * 9 + [1, 20])
    return Tensor(tuple(shape), tuple(strides), 4096 + 4 * rng.choice([0, 0, 4, 1000, 2000, 3000]))


def random_calls(axes):
    rng, rank = random.Random(0), rank_of(axes)
    for _ in range(600):
        shape = rng.choices([0, 1, 2, 3], [1, 8, 6, 6], k=rank)
        shapes = (shape if rng.random() < 0.95 else rng.choices([1, 2], k=rank) for _ in range(3))
        x, y, out = (random_tensor(rng, each, axes) for each in shapes)
        yield x, y, rng.choice([replace(y), out, out, out])


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_the_three_agree_on_calls_with_out(c_judges, axes):
    checker, one = Checker(program(axes).signature), Tensor(*[(1,) * rank_of(axes)] * 2, 16)
    fast_path = FastPath(checker, (1.0, one, one), [replace(one, address=32)])
    seen = collections.Counter()
    for x, y, out in random_calls(axes):
        verdict, in_c = evaluated(checker, (x, y, out)), judged_in_c(c_judges, axes, (x, y, out))
        served = fast_path(x, y, [out])
        if isinstance(verdict, str):
            (reason,) = (each for each in REASONS if each in verdict)
            assert REASONS[reason] in in_c and served is None, (x, y, out)
            seen[reason] += 1
            continue
        assert in_c == verdict and served in (None, (out, verdict)), (x, y, out)
        # The front end picks a stride order by `fold`, before there is a signature.
        folded = (fold(view_of(each), axes) for each in (x, y, out))
        assert verdict[3:] == tuple(n for each in folded for n in each.sizes + each.strides)
        is_far = all(abs(out.address - each.address) > 2000 or each == out for each in (x, y))
        assert served or not is_far or 0 in out.shape or len(axes) > 2, (x, y, out)
        seen["served" if served else "declined"] += 1
    assert seen["served"] >= 20 and seen["overlaps x"]
    if len([group for group in axes if group]) > 1:
        assert seen.keys() >= {"declined", "but its axis", "stride order", "the very same view"}


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_the_three_agree_on_a_result_that_is_allocated(c_judges, axes):
    checker, one = Checker(program(axes).signature), Tensor(*[(1,) * rank_of(axes)] * 2, 16)
    fast_path = FastPath(checker, (1.0, one, one), None)
    for x, y, _ in random_calls(axes):
        verdict, served = evaluated(checker, (x, y)), fast_path(x, y, None)
        if isinstance(verdict, str):
            assert served is None, (x, y)
            continue
        ((_, shape, strides),) = checker.plan([view_of(x), view_of(y)]).allocations
        result = Tensor(shape, strides, NEW_ADDRESS)
        wanted = (*verdict[:2], view_of(result).address, *verdict[2:])
        assert judged_in_c(c_judges, axes, (x, y, result)) == wanted, (x, y)
        assert served == (None if 0 in shape else (result, wanted)), (x, y)


@pytest.mark.parametrize(
    ("strides", "is_taken"),
    [((8, 4, 1), True), ((4, 8, 1), True), ((4, 6, 1), False), ((4, 4, 1), False)],
)
def test_a_results_outer_axes_may_lie_in_any_order(c_judges, strides, is_taken):
    axes = (0,), (1,), (2,)
    x = Tensor((2, 2, 4), (8, 4, 1), 4096)
    tensors = x, x, Tensor(x.shape, strides, 8192)
    verdicts = evaluated(Checker(program(axes).signature), tensors)
    for verdict in (verdicts, judged_in_c(c_judges, axes, tensors)):
        assert isinstance(verdict, tuple) if is_taken else "its elements overlap" in verdict


def test_a_shape_that_divides_by_zero_is_an_error_and_no_crash():
    signature = tiny.axpy().signature
    result = replace(signature.results[0], shape=("M // (N - 1)", "power(N, 2)"))
    checker = Checker(replace(signature, results=(result,)))
    good, bad = (Tensor((6, n), (n, 1), 4096) for n in (3, 1))
    fast_path = FastPath(checker, (1.0, good, good), None)
    assert fast_path(good, good, None)[0].shape == (3, 9)
    assert fast_path(bad, bad, None) is None
    assert "divides by zero" in evaluated(checker, (bad, bad))
