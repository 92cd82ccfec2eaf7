"""gemm-profile's flags and input files."""

import re

import numpy as np
import pytest
from support.tools import ROOT

from gemmc import Error
from gemmc.dialect.workload import Sizes
from gemmc.runtime.dtypes import DTYPES
from gemmc.tools.profile.arguments import ARGUMENTS
from gemmc.tools.profile.command_line import FLAGS, parse_options, spelled
from gemmc.tools.profile.distributions import parse_distribution
from gemmc.tools.profile.sweep import Sweep
from gemmc.tools.profile.tensors import Tensor
from gemmc.tools.profile.values import warn


def requests(*words):
    return list(Sweep(parse_options([*map(str, words)])))


def values(flag):
    (found,) = parse_options([flag]).sweep.values()
    return found


def test_integers_are_lists_and_ranges_that_include_their_end():
    assert values("--m=8,56:60:2,3:5") == [8, 56, 58, 60, 3, 4, 5]


@pytest.mark.parametrize(("kind", "median"), [("rand", 4096), ("randlg2", 256)])
def test_random_sizes_keep_their_bounds_their_multiple_and_their_law(kind, median):
    drawn = values(f"--m={kind}:5:8192:500:8")
    assert len(drawn) == 500 and all(8 <= m <= 8192 and m % 8 == 0 for m in drawn)
    assert 0.6 < np.median(drawn) / median < 1.6
    assert drawn == values(f"--m={kind}:5:8192:500:8") != values(f"--n={kind}:5:8192:500:8")


def test_earlier_arguments_change_fastest_whatever_the_order_of_the_flags():
    found = [
        (r.problem, r.arguments["m"], r.arguments["k"]) for r in requests("--k=3,4", "--m=1,2")
    ]
    assert found == [(1, 1, 3), (2, 2, 3), (3, 1, 4), (4, 2, 4)]


def test_every_spelling_of_a_flag_means_the_same():
    usual = "f.mlir --m=8 --alpha=-1,2 --accum=f32 --split_k_slices=2 --append=1 --verbose=false"
    other = "--problem-size::m 8 --alpha -1,2 --accumulator-type=F32 --split-k-slices 2 "
    other += "--verbose 0 --append f.mlir"
    assert parse_options([*usual.split(), "--output=o"]) == parse_options(
        [*other.split(), "-output", "o"]
    )


def test_types_and_layouts_go_by_cutlasss_names_and_ours():
    assert values("--A=fe4m3:t,e4m3:row,S8:col,i8:n,*:column,f16:*,bfloat16") == [
        *[Tensor("e4m3", "row")] * 2,
        *[Tensor("i8", "column")] * 2,
        *(Tensor("*", "column"), Tensor("f16", "*"), Tensor("bf16", None)),
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--B=em52", "did you mean e5m2?"),
        ("--A=f16:colum", "did you mean column?"),
        ("--A=cf32", "no complex types"),
        ("--A=s8:nk32", "interleaved"),
        ("--ouput=x", "unknown flag --ouput; did you mean --output?"),
        ("--operation=Conv2d", "no convolution"),
        ("--operation=SparseGemm", "no sparse products"),
        ("--op_class=simt", "tensorop"),
        ("--m --n=1", "--m needs a value"),
        ("--m=0", "from 1 to"),
        ("--m=1.000", "whole number"),
        ("--m=64:8", "is empty"),
        ("--m=1:8:0", "from 1 to"),
        ("--m=rand:9:15:3:8", "no multiple of 8"),
        ("--m=1:2000000000", "2,000,000,000 problems"),
        ("--m=1:1000 --n=1:1000 --kernels=a,b", "2,000,000 problems"),
        ("--alpha=nan", "finite"),
        ("--verbose=maybe", "truth value"),
        ("--devices=0,1", "one GPU"),
        ("--dist=uniform,mean:1", "unknown parameter of uniform"),
        ("--dist=uniform,min:2,max:1", "min may not exceed max"),
        ("--problem-sizes=[8x8]", "64x128x256"),
        ("--verification-required --verification-enabled=false", "turn verification off"),
        ("a.mlir b.mlir", "at most one input"),
    ],
)
def test_bad_flags_say_why(words, message):
    with pytest.raises(Error, match=re.escape(message)):
        requests(*words.split())


@pytest.mark.parametrize(
    "flag",
    [
        *("--split_k_mode=parallel", "--cluster_m_fallback=2", "--A=f16:row:64", "--m=1 --m=2"),
        *("--library-algo-mode=best", "--providers=cudnn", "--verification-providers=cublas"),
        *("--allocations=1", "--initialization-provider=device", "--error-on-no-match=0"),
    ],
)
def test_a_flag_without_effect_warns(flag, capsys):
    warn.cache_clear()
    parse_options(flag.split())
    assert capsys.readouterr().err.count("warning") == 1


def test_the_docs_list_every_flag():
    page = (ROOT / "docs" / "profiler.md").read_text()
    assert [name for name in (*FLAGS, *ARGUMENTS) if f"`{spelled(name)}`" not in page] == []


SAVED_AS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "blank rows": lambda text: f"\n# A remark.\n{text}".replace("\n", "\n ,,\n").encode(),
    "semicolons": lambda text: re.sub(r",|(?<=\d)x", ";", text).replace(".", ",").encode(),
    "tabs": lambda text: re.sub(r",|(?<=\d)x", "\t", text).encode(),
    "spaces": lambda text: re.sub(r",|(?<=\d)x", "  ", text).encode(),
    "capitals": lambda text: text.upper().encode(),
    "no last newline": lambda text: text.strip().encode(),
}


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_files_read_the_same_however_they_were_saved(save, tmp_path):
    tests, sizes = tmp_path / "tests.csv", tmp_path / "sizes.txt"
    tests.write_bytes(save("procedural_name,m,A,alpha\n*e4m3*,16,e4m3:row,2.5\nsgemm,8,f32,1\n"))
    sizes.write_bytes(save("64x128x256\n16x8x8\n"))
    found = requests("--testlist-file", tests, "--m=5", "--n=7")
    assert [(each.pattern.lower(), each.arguments) for each in found] == [
        ("*e4m3*", {"m": 16, "n": 7, "A": Tensor("e4m3", "row"), "alpha": 2.5}),
        ("sgemm", {"m": 8, "n": 7, "A": Tensor("f32"), "alpha": 1}),
    ]
    (groups,) = values(f"--problem-sizes-file={sizes}")
    assert groups.shapes == (Sizes(64, 128, 256), Sizes(16, 8, 8))


@pytest.mark.parametrize(
    "text",
    [
        "M x N x K\n1024x16x8",
        "M N K\n1024 16 8",
        "k;layer;N;m\n8;up;16;1024",
        'm,n,k\n"1,024",16,8',
    ],
)
def test_a_size_file_may_have_a_header(text, tmp_path):
    (tmp_path / "sizes").write_text(text)
    (groups,) = values(f"--problem-sizes-file={tmp_path / 'sizes'}")
    assert groups.shapes == (Sizes(1024, 16, 8),)


def test_a_target_is_named_or_refused():
    assert parse_options(["--target=sm_80"]).target == "sm_80"
    with pytest.raises(Error, match=r"--target=sm_70: .*sm_80"):
        parse_options(["--target=sm_70"])


def test_a_comma_in_a_cell_is_part_of_a_number(tmp_path):
    (tmp_path / "t").write_text('m,beta\n"1,024","0,5"\n')
    (found,) = requests("--testlist-file", tmp_path / "t")
    assert found.arguments == {"m": 1024, "beta": 0.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists nothing"),
        ("kernel,m\n", ":1: the test list has a header and no rows"),
        ("sgemm,16\n", ":1: expected a header"),
        ("kernel,m,M\na,1,2", "two columns give m"),
        ("kernel,m\n\na,x", ":3: m: expected a whole number"),
        ("kernel,m\na,1,024", ":2: the row has 3 cells"),
        ('kernel,alpha\na,"1,024"', "could mean several things"),
    ],
)
def test_a_bad_test_list_names_its_line(text, message, tmp_path):
    (tmp_path / "t").write_text(text)
    with pytest.raises(Error, match=message):
        requests("--testlist-file", tmp_path / "t")


@pytest.mark.parametrize(
    ("text", "dtype", "expected"),
    [
        ("identity", "f32", [[1, 0, 0], [0, 1, 0]]),
        ("sequential,start:1,delta:0.3,scale:1", "f16", [[1, 1, 1.5], [1.5, 2, 2.5]]),
        ("sequential,start:100,delta:10", "i8", [[100, 110, 120], [127, 127, 127]]),
        ("sequential,start:-9,delta:4", "i4", [[8, 11, 15], [3, 7, 7]]),
        ("uniform,min:2,max:2", "e4m3", [[2] * 3] * 2),
        ("gaussian,mean:3,stddev:0", "bf16", [[3] * 3] * 2),
    ],
)
def test_distributions(text, dtype, expected):
    array = parse_distribution(text).fill(np.random.default_rng(0), DTYPES[dtype], (2, 3))
    assert array.dtype == DTYPES[dtype].numpy
    assert array.astype(float).tolist() == expected
