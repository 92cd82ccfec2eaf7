"""Which kernels gemm-profile's filters, names and patterns select. Nothing is run."""

import re

import numpy as np
import pytest
from support.tools import EXAMPLE

import gemmc
from gemmc import Error
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.plan.workload import Sizes
from gemmc.frontend.jit import blas
from gemmc.frontend.jit.kernels import Kernels, Options, _compile
from gemmc.tools.profile.cli.options import parse_options
from gemmc.tools.profile.cli.values import NoKernel
from gemmc.tools.profile.main import Session
from gemmc.tools.profile.plan.defaults import products_for, wish_of
from gemmc.tools.profile.plan.jobs import Gap, JobPlanner
from gemmc.tools.profile.plan.kernel_names import matches
from gemmc.tools.profile.plan.operations import subjects_for
from gemmc.tools.profile.plan.problems import function_of
from gemmc.tools.profile.plan.sweep import Sweep, resolve
from gemmc.tools.profile.rows import Outcome, Row, bytes_of, flops_of
from gemmc.tools.profile.run.checking import Checker, Sample, compare_as_cutlass, shrunk
from gemmc.tools.profile.run.data import make_data
from gemmc.tools.profile.worker import DeviceInfo

STREAM_K = (
    "cutlass3x_sm90_tensorop_s64x128x32gemm_e5m2_e4m3_f32_f32_f32_128x128x128_2x1x1_0_tnn_align16"
    "_stream_k_warpspecialized_cooperative_epi_nosmem"
)
PAIRS = "cutlass3x_sm100_tensorop_gemm_bf16_bf16_f32_void_f32_256x128x64_2x1x1_0_tnt_align8_2sm"
NVFP4 = (
    "cutlass3x_sm100_bstensorop_gemm_ue4m3xf4_ue4m3xf4_f32_void_bf16_256x256x256_0x0x1_0_tnt"
    "_align32_o_vs16_2sm_epi_tma"
)
# A whole preset spares the search.
QUICK = "--config=tile=64x64x64,warps=4x1,schedule=cooperative,swap_ab=false"


def planned(flags, local="sm_90a"):
    options = parse_options(flags.split())
    planner = JobPlanner(options, DeviceInfo("the simulator", local))
    (step,) = [step for request in Sweep(options) for step in planner.plan(request)]
    if isinstance(step, Gap):
        raise step.reason
    return step


def resolved(flags):
    (request,) = Sweep(parse_options(flags.split()))
    return resolve(request)


def products(flags):
    return [
        "_".join([*each.types, "".join("tn"[x == "column"] for x in each.layouts), each.math])
        for each in products_for(wish_of(resolved(flags)[1]))
    ]


def subject(flags):
    (found,) = subjects_for(*resolved(flags))
    return found


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", "bf16_bf16_f32_bf16_bf16_tntt_"),
        ("--A=fe5m2", "e5m2_e5m2_f32_bf16_bf16_tntt_"),
        ("--B=s8:row", "i8_i8_i32_i32_i32_tttt_"),
        ("--C=f16:column", "f16_f16_f32_f16_f16_tnnn_"),
        ("--C=void --D=f32", "bf16_bf16_f32_void_f32_tntt_"),
        ("--accum=f64", "f64_f64_f64_f64_f64_tntt_"),
        ("--A=f16 --B=f8 --runtime_input_datatype_b=e5m2", "f16_e5m2_f32_f16_f16_tntt_"),
        ("--A=bf16 --B=s4:*", "bf16_i4_f32_bf16_bf16_tntt_"),
        ("--kernels=*e4m3*", "e4m3_e4m3_f32_bf16_bf16_tntt_"),
        ("--kernels=*e4m3* --A=f16", "f16_e4m3_f32_f16_f16_tntt_"),
        ("--kernels=*void_f16*nt*", "f16_f16_f32_void_f16_nttt_"),
        ("--kernels=*fp8_fastaccum*", "e4m3_e4m3_f32_bf16_bf16_tntt_fastaccum"),
        ("--kernels=*f16_f16_f32_f32*", "f16_f16_f32_f32_f32_tntt_"),
        ("--kernels=sgemm", "f32_f32_f32_f32_f32_tntt_"),
        ("--kernels=cutlass_tensorop_s*gemm_f16_*_nt_align8", "f16_f16_f32_f32_f32_ntnn_"),
        ("--kernels=cutlass_tensorop_h16816gemm_128x128_64x3_tn", "f16_f16_f16_f16_f16_tnnn_"),
        ("--kernels=cutlass_tensorop_s1688tf32gemm_64x64_16x4_tn", "tf32_tf32_f32_f32_f32_tnnn_"),
        ("--kernels=cutlass_tensorop_s8_i16832gemm_s8_64x64_64x5_tn", "i8_i8_i32_i8_i8_tnnn_"),
        ("--kernels=cutlass_tensorop_i168256xorgemm_b1", "b1_b1_i32_i32_i32_tntt_xor"),
        (f"--kernels={STREAM_K}", "e5m2_e4m3_f32_f32_f32_tnnn_"),
    ],
)
def test_what_is_left_out_gets_a_default(flags, expected):
    assert products(flags) == [expected]


def test_a_star_sweeps():
    found = products("--accum=f32 --A=f16:* --B=f8:* --C=f16:*")
    assert sorted(found) == sorted(
        f"f16_{b}_f32_f16_f16_{x}{y}{z}{z}_"
        for b in ("e4m3", "e5m2")
        for x in "tn"
        for y in "tn"
        for z in "tn"
    )
    assert len(products("--A=* --B=*")) == 13
    assert {each.split("_")[1] for each in products("--A=b1 --B=*")} == {"b1"}


def test_a_cutlass_name_is_decoded_and_our_name_for_it_gives_the_same_kernel():
    job = planned(f"--kernels={STREAM_K} --m=2048 --n=8448 --k=8192")
    (config,) = job.configs
    columns = job.arguments(config)
    assert (config.schedule, config.split_k) == ("cooperative", "stream")
    shapes = [columns[f"{what}_{axis}"] for what in ("cta", "cluster") for axis in "mnk"]
    assert shapes == ["128", "128", "128", "2", "1", "1"]
    assert [columns[x] for x in "ABD"] == ["fe5m2:row", "fe4m3:column", "f32:column"]
    name = job.name(config)
    assert matches("sm90*gemm_e5m2_e4m3_f32*128x128x128_2x1x1*tnn*stream_k*cooperative", name)
    assert not matches("*e4m3*e5m2*", name)
    again = planned(f"--kernels={name} --m=8")
    assert (again.configs, again.subject.product) == (job.configs, job.subject.product)


@pytest.mark.parametrize(
    ("name", "atom", "tile", "ours"),
    [
        (PAIRS, "tcgen05.m128k16.pair", (128, 128, 64), "sm100_tensorop*256x128x64_2x1x1*_2sm_"),
        (
            PAIRS.replace("2x1x1", "1x1x1").replace("2sm", "1sm"),
            *("tcgen05.m128k16", (256, 128, 64), "256x128x64_1x1x1*_1sm_"),
        ),
        (NVFP4, "tcgen05.m128k64.nvfp4.pair", (128, 256, 256), "ue4m3xe2m1_ue4m3xe2m1*vs16_2sm"),
        (
            "cutlass3x_sm103_bstensorop_gemm_ue8m0xe2m1_ue8m0xe2m1_f32_void_f16_128x128x768_1x1x1_0"
            "_tnt_align32_o_vs32_ultra_1sm_nopf_epi_nosmem",
            *("tcgen05.m128k64.mxfp4", (128, 128, 256), "sm103_bstensorop*vs32_1sm"),
        ),
        (
            "cutlass3x_sm120_bstensorop_gemm_grouped_ue8m0xe4m3_ue8m0xe5m2_f32_void_f32_64x128x128"
            "_1x1x1_0_tnt_align16_pingpong_q",
            *("mma.m16n8k32.mxfp8", (64, 128, 128), "sm120*grouped_ue8m0xe4m3*pingpong_mma"),
        ),
    ],
)
def test_blackwells_names_are_read_and_written(name, atom, tile, ours):
    job = planned(f"--kernels={name} --config=swap_ab=false")
    (config,) = job.configs
    assert (config.atom, config.tile) == (atom, tile)
    assert job.arguments(config)["cta_m"] == re.search(r"_(\d+)x\d+x\d+_", name)[1]
    assert matches(ours, job.name(config))
    again = planned(f"--kernels={job.name(config)}")
    assert (again.configs, again.subject.product) == (job.configs, job.subject.product)


def test_a_gpu_gets_only_targets_that_it_runs():
    assert planned(f"--kernels={PAIRS}", local="sm_103a").target.name == "sm_103a"
    assert (
        planned("--max_cc=100 --cta_m=64 --cta_n=64 --cta_k=32", "sm_120a").target.name == "sm_89"
    )


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--operation=blockScaledGemm", ("e2m1", "e4m3", 16)),
        ("--operation=block_scaled_gemm --A=fe5m2", ("e5m2", "e8m0", 32)),
        ("--kernels=*vs32*", ("e2m1", "e8m0", 32)),
        ("--kernels=*ue8m0xe4m3*", ("e4m3", "e8m0", 32)),
        ("--kernels=cutlass*gemm_ue8m0xf8* --runtime_input_datatype_a=e5m2", ("e5m2", "e8m0", 32)),
    ],
)
def test_block_scales_suit_the_operands_unless_a_name_says_otherwise(flags, expected):
    operation, point = resolved(flags)
    (product,) = products_for(wish_of(point))
    assert operation == "block_scaled_gemm"
    assert (product.types.b, product.scales, product.block[2]) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--cta_m=16 --cta_n=128 --cta_k=64 --stages=3",
        "--cta_n=40 --cluster_n=1",
        "--inst_m=16 --warps_m=2 --split_k_slices=3",
        "--max_cc=89 --raster_order=along_n --swizzle_size=2",
    ],
)
def test_a_row_has_the_values_that_its_filters_ask_for(flags):
    job = planned(flags)
    columns = job.arguments(job.configs[0])
    columns["max_cc"] = columns["min_cc"]
    asked = dict(re.findall(r"--(\w+)=(\S+)", flags))
    assert {name: columns[name] for name in asked} == asked


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--cta_m=100 --cta_n=100 --cta_k=64", "must be a multiple of"),
        (f"{QUICK} --cluster_k=2", "no legal config has cluster_k=2"),
        (f"{QUICK} --kernels=nonsense", "no name matches; the best kernel is gemmc_sm90"),
        (f"{QUICK} --ignore-kernels=bf16", "leaves out every kernel"),
        ("--A=s8 --B=s8 --accum=f32", "accumulate in s32, not in f32"),
        ("--A=b1 --B=f16", "b1 takes b1"),
        ("--A=s4:column", "packed along K"),
        ("--C=s4", "C cannot be s4"),
        ("--C=void --beta=1", "C is void"),
        ("--min_cc=100", "outside min_cc and max_cc"),
        (f"--A=f16 --kernels={STREAM_K}", "both f16 and e5m2"),
        ("--kernels=cutlass_simt_sgemm_128x128_8x2_nn_align1", "tensorop"),
        (f"--kernels={PAIRS.replace('2x1x1', '4x2x1')}", "pair takes a cluster of 2x1; got 4x2"),
        (f"--kernels={NVFP4}_epiVs16t", "gemmc.quantize"),
        ("--kernels=cutlass3x_sm120_bstensorop_gemm_ue8m0xe3m2", "no 6-bit floats"),
        (f"--kernels={NVFP4} --operation=gemm", "both gemm and block_scaled_gemm"),
        ("--operation=block_scaled_gemm --A=f16", "A cannot be f16; it may be e2m1, e4m3, e5m2"),
        ("--kernels=cutlass3x_sm90_magic", "'magic' is no word"),
        ("--operation=gemm --num_groups=2", "gemm does not take --num_groups"),
        ("--problem-sizes=[8x8x8] --m=8", "in one way"),
        (f"{EXAMPLE} --A=f16", "linear_gelu has A=bf16:row"),
        (f"{EXAMPLE} --alpha=2", "no number that is called alpha"),
    ],
)
def test_a_filter_that_nothing_satisfies_says_why(flags, reason):
    with pytest.raises(NoKernel, match=reason):
        planned(flags)


MODULE = """
import gemmc
import numpy as np

@gemmc.jit(config={"tile": (64, 64, 128), "warps": (4, 1), "stages": 2})
def scaled(a, sa, b, sb, bias, residual, alpha=0.25):
    a, b = gemmc.scale(a, sa, block=(1, 128)), gemmc.scale(b, sb, block=(128, 128))
    return (alpha * (a @ b.T) + bias + residual).astype("bf16")

def packed(x, w):
    return x @ gemmc.unpack(w, "i4").T
"""


def test_a_python_functions_arguments_are_guessed_or_taken_from_its_module(tmp_path):
    path = tmp_path / "model.py"
    path.write_text(MODULE)
    job = planned(f"{path}:scaled --A=e4m3 --m=3 --n=200 --k=384")
    *arrays, alpha = make_data(job.subject, job.subject.shapes[0], parse_options([])).arguments
    assert [x.shape for x in arrays] == [(3, 384), (3, 3), (200, 384), (2, 3), (200,), (3, 200)]
    assert (arrays[2].dtype.name, alpha, job.configs[0].stages) == ("float8_e4m3fn", 0.25, 2)

    with pytest.raises(Error, match="variables called x, w"):
        planned(f"{path}:packed")
    with pytest.raises(Error, match="did you mean packed"):
        planned(f"{path}:pakced")
    path.write_text(f"{MODULE}x, w = np.empty((5, 64), np.float16), np.empty((16, 32), np.uint8)")
    found = planned(f"{path}:packed --m=7 --cta_m=8 --cta_n=64 --cta_k=64").subject
    assert (found.shapes, found.product.types[:2]) == ((Sizes(7, 16, 64),), ("f16", "i4"))


@pytest.mark.parametrize(("m", "k"), [(1, 60), (24, 64)])
def test_a_winner_is_filed_where_a_call_from_python_looks(m, k):
    a, b, c = (np.empty(shape, np.float16) for shape in ((m, k), (40, k), (m, 40)))
    calls = {
        "": gemmc.jit(lambda x, w: (x @ w.T).astype("f16")).specialize(a, b),
        "--beta=1": blas._jitted.specialize(a, b.T, c, 1.0, 1.0, None),
    }
    for flags, call in calls.items():
        found = subject(f"--m={m} --n=40 --k={k} --A=f16 {flags}")
        tuning_key = Kernels(Options({})).tuning_key(call, "sm_90a")
        assert (found.workload, *found.shapes) == (tuning_key.workload, tuning_key.sizes)


def test_the_formulas_give_the_figures_of_a_posted_run():
    posted = subject("--A=f32 --m=16 --n=1000 --k=2048")
    outcome = Outcome("passed", "", 0.271053e-3)
    row = Row(1, "gemmc", "gemm", "", {}, outcome, bytes_of(posted), flops_of(posted))
    assert row.cells()[-6:] == ["8387072", "65568000", "7", "0.271053", "28.8175", "241.901"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--A=s4 --B=s4 --C=f16 --D=f32 --beta=1 --batch_count=3", 3 * (1024 + 2048 + 2 * 256)),
        ("--operation=blockwise_gemm", 2048 + 4096 + 256 + 4 * (8 * 2 + 2)),
        ("--num_groups=2", 2 * (4096 + 8192 + 256)),
    ],
)
def test_bytes(flags, expected):
    assert bytes_of(subject(f"--m=8 --n=16 --k=256 {flags}")) == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--m=24 --n=40 --k=64 --A=f16 --C=f32",
        "--m=40 --n=2600 --k=16 --operation=blockwise_gemm --beta=1 --C=f32:column",
    ],
    ids=["whole", "sampled"],
)
def test_the_check_is_tight_and_on_real_values(flags):
    found, options = subject(flags), parse_options([])
    data = make_data(found, found.shapes[0], options)
    assert np.mean(data.arguments[0].astype(float) % 1 != 0) > 0.9
    checker, (result,) = Checker(found, data, options), data.results
    (expected,) = evaluate(function_of(found.mlir), data.arguments)

    def verdict(values):
        result[...] = values
        return checker.check().disposition

    assert verdict(expected) == "passed"
    assert verdict(expected * (1.05 if found.product.block else 1.0002)) == "incorrect"
    assert verdict(np.vstack([expected[:-1], expected[:1]])) == "incorrect"
    result[...] = expected
    result.view(np.uint32)[7, 30] = 2**32 - 1
    assert checker.check().disposition == "incorrect"


def test_cutlasss_comparison():
    found, expected = np.array([1.09, 1.11, 1e-4, 3e-4]), np.array([1.0, 1, 0, 0])
    counts = [
        compare_as_cutlass(*x, 0.05, 2**-8).mismatches for x in zip(found, expected, strict=True)
    ]
    assert counts == [0, 1, 0, 1]
    assert compare_as_cutlass(found, found + 1e-9 * (found > 1.1), 0, 2**-8).mismatches == 1


def test_a_smaller_problem_keeps_its_ragged_edges():
    function = function_of(subject("").mlir)
    assert shrunk(function, Sizes(2049, 8456, 8200), 2**25) == Sizes(257, 264, 264)


@pytest.mark.parametrize(
    "result",
    ["gemmc.matmul(x, w, ends=ends)", "(x @ w).max(axis=1)", "gemmc.iota(x @ w, 1) + x @ w"],
)
def test_a_result_that_depends_on_its_place_is_never_sampled(result, tmp_path):
    path = tmp_path / "model.py"
    path.write_text(
        "import gemmc, numpy as np\n"
        "x, w, ends = np.empty((8, 16), 'f2'), np.empty((4, 16, 32), 'f2'), np.empty(4, 'i4')\n"
        f"def f(x, w, ends): return {result}"
    )
    found = planned(f"{path}:f {QUICK}").subject
    assert not Sample(function_of(found.mlir), Sizes(4096, 4096, 16, 4), 0)


def test_sm_count_holds_under_a_schedule_that_is_not_persistent():
    flags = "--m=256 --n=256 --k=32 --target=sm_80 --config=tile=32x32x32,split_k=1 --sm-count=2"
    (job,) = Session(parse_options(flags.split()), None, None, None)._compiles(planned(flags))
    (launch,) = _compile(job).variants[0].launches
    assert "resident_clusters" in launch.blocks


def test_a_batch_invariant_reduction_has_one_tile_at_every_m(tmp_path):
    path = tmp_path / "layer.py"
    path.write_text(
        "import gemmc\nf = gemmc.jit(lambda x, w: (x @ w).sum(1), batch_invariant=True)"
    )
    small, large = (planned(f"{path} --m={m} --n=4096 --k=4096") for m in (1, 8192))
    for field in ("atom", "tile", "warps", "schedule", "swap_ab", "split_k"):
        assert getattr(small.configs[0], field) == getattr(large.configs[0], field)


def test_a_size_that_a_window_does_not_divide_has_no_kernel(tmp_path):
    path = tmp_path / "layer.py"
    path.write_text("import gemmc\nf = gemmc.jit(lambda x, w: gemmc.pool(x @ w, (2, 2)))")
    with pytest.raises(NoKernel, match=r"m is 15, but .* a multiple of 2, as a window of 2 needs"):
        planned(f"{path} --m=15")
