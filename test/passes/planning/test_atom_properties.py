"""Planning follows what an atom states, as shown on instructions that no target has."""

from dataclasses import replace

from gemmc.dialect.hardware.atoms import REGISTERS, SHARED, find_atom
from gemmc.dialect.plan.workload import Access, Contraction, K, M, N, Workload
from gemmc.passes.planning.recipe import recipe_for

BF16 = find_atom("wgmma.m64k16", "bf16", "bf16", "f32")
FP8 = find_atom("wgmma.m64k32.fp8", "e4m3", "e4m3", "f32")


def workload(dtype):
    contraction = Contraction(Access(dtype, (M, K)), Access(dtype, (N, K)))
    return Workload((contraction,), (), (Access("f32", (M, N)),))


def recipe(atom, **changes):
    return recipe_for(workload(atom.lhs), replace(atom, **changes), 128, 256)


def test_sums_are_promoted_for_their_bits_and_not_for_the_operands_type():
    assert recipe(FP8).promotes and not recipe(FP8, sum_bits=24).promotes
    assert recipe(BF16, sum_bits=14).promotes and not recipe(BF16).promotes


def test_an_operand_passes_through_registers_if_it_may_lie_nowhere_else():
    a, b, c = BF16.operands
    for space in (REGISTERS, SHARED):
        paths = recipe(BF16, operands=(replace(a, spaces=(space,)), b, c)).paths
        assert [path.in_registers for path in paths] == [space == REGISTERS, False]


def test_only_an_asynchronous_instruction_takes_a_span_at_once():
    assert (recipe(BF16).slice, recipe(BF16, asynchronous=False).slice) == (256, 16)
