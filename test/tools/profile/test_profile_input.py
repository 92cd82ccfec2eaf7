"""gemm-profile's flags and input files."""

import re

import numpy as np
import pytest
from support.tools import ROOT

from gemmc import Error
from gemmc.dialect.plan.workload import Sizes
from gemmc.runtime.dtypes import DTYPES
from gemmc.tools.profile.cli.options import FLAGS, parse_options, spelled
from gemmc.tools.profile.cli.sweep_flags import ARGUMENTS
from gemmc.tools.profile.cli.type_names import Tensor
from gemmc.tools.profile.cli.values import parse_distribution, warn
from gemmc.tools.profile.plan.sweep import Sweep


def requests(*words):
    return list(Sweep(parse_options([*map(str, words)])))


def values(flag):
    (found,) = parse_options([flag]).sweep.values()
    return found


def test_integers_are_lists_and_ranges_that_include_their_end():
    assert values("--m=8,56:60:2,3:5") == [8, 56, 58, 60, 3, 4, 5]


def test_an_integer_may_be_written_as_a_float():
    assert values("--m=1.6e+01,1E3,8.,4.000000,4.096000000000000000e+03") == [16, 1000, 8, 4, 4096]


def test_the_kinds_of_dense_product_are_one():
    assert values("--gemm_kind=batched,Array,gemm,universal") == ["universal"] * 4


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
        ("--n=8 --h 224 --w=224", "--h is for convolution"),
        ("--pad_h=1", "--pad_h is for convolution"),
        ("--Activation=f16:nhwc", "is for convolution"),
        ("--A=f16:nhwc", "a layout of convolution"),
        ("--fill_mode=lower", "symmetric or triangular"),
        ("--gemm_kind=planar_complex", "no complex"),
        ("--x=1", "unknown flag --x. See"),
        ("--m=4,096", "a comma makes a list"),
        ("--m=1.65e1", "whole number"),
        ("--m=1e999", "whole number"),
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


def test_the_docs_name_only_flags_that_exist():
    page = (ROOT / "docs" / "reference" / "profiler.md").read_text()
    aliases = {"--help", "--tune", "--problem-size", "--accumulator-type"}
    assert set(re.findall(r"--\w[\w-]*", page)) - aliases <= set(map(spelled, [*FLAGS, *ARGUMENTS]))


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
    "a title": lambda text: f"Shapes of a model (v2)\nSaved on 2 May 2025\n\n{text}".encode(),
    "a total": lambda text: f"{text}Total,24,,3.5\n".encode(),
    "Windows-1252": lambda text: f"# Größe\n{text}".replace("x", "\xd7").encode("cp1252"),
    "UTF-8": lambda text: f"# 矩阵乘法\n{text}".replace("x", "\xd7").encode(),
    "a fence": lambda text: f"```csv\n{text}```\n".encode(),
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
        "# n,k,m\n16,8,1024",
        "# n k m\n1.6e+01,8.0e+00,1.024e+03",
        "# NxKxM\n16x8x1024  # The first layer.",
        "# Columns: K, M, N\n# A remark.\n8 1024 16",
        "# N (out), K (in), M (tokens)\n16,8,1024",
        "n_out,k_in,size_m\n16,8,1024",
        "# layer,n,k,m\nup,16,8,1024",
        "#,n,k,m\n1,16,8,1024",
        ",n,k,m\n0,16,8,1024",
        "# We vary K, with M and N fixed.\n# K=8, N=16, M=1024\n1024x16x8",
        "# Sweeps k, m, n\nm,n,k\n1024,16,8",
        "Layers,,,\n,,,\nlayer,M (rows),n,k\nup,1024,16,8\nGrand Total,1024,16,8",
        'm;n;k;note\n1\xa0024;1,6E+01;8,0;"two\nlines"',
        "| n | k | m |\n|---|---|--:|\n| 16 | 8 | 1024 |",
        "(1024, 16, 8),",
        "# Shapes (n, k, m)\n16,8,1024",
        "// nkm\n16,8,1024",
        "Layers,,\n,,\n1024,16,8",
        "# id n k m\n0,16,8,1024",
        "m,n,k,reduction\n1024,16,8,sum",
        "# N by K by M\n16,8,1024",
        "Llama 3.1 70B\n2025-05-02 10:30\nm,n,k\n1024,16,8",
        "| layer | m | n | k |\n| up | 1024 | 16 | 8 |\n| **Total** | 1024 | 16 | 8 |",
        "layer,m,n,k\nup,1024,16,8\nGeomean,1024,16,8\nSum of all,1024,16,8",
    ],
)
def test_a_size_file_may_have_a_header(text, tmp_path):
    assert shapes_in(text, tmp_path) == (Sizes(1024, 16, 8),)


def shapes_in(text, folder):
    (folder / "sizes").write_text(text)
    (groups,) = values(f"--problem-sizes-file={folder / 'sizes'}")
    return groups.shapes


def test_each_of_several_joined_files_keeps_its_own_header(tmp_path):
    text = "1x2x3\n# n,k,m\n2,3,1\nname;k;m;n\nup;3;1;2\nK x N x M\n3x2x1\nm,n,k\n1,2,3\n"
    text += "name,k,m,n\nup,3,1,2\n# NxMxK\n2x1x3"
    assert shapes_in(text, tmp_path) == (Sizes(1, 2, 3),) * 7
    (tmp_path / "t").write_text("# kernel,m,n\na,1,2\nn;kernel;m\n2;a;1\n")
    found = requests("--testlist-file", tmp_path / "t")
    assert [(each.pattern, each.arguments) for each in found] == [("a", {"m": 1, "n": 2})] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# Sweeps k, m, n\n1,2,3", ":1: the line may mean .* k, m, n"),
        ("# Layers of a model (n, k, m)\n1,2,3", ":1: the line may mean .* n, k, m"),
        ("# N = out, K = in, M = tokens\n1,2,3", ":1: the line may mean .* n, k, m"),
        ("# The columns are N, K and M\n1,2,3", ":1: the line may mean .* n, k, m"),
        ("out,in,tokens\n1,2,3", ":1: a header must name m, n and k"),
        ("l6x8x8\n8x8x8", ":1: expected a whole number"),
        ("8x8\nm,n,k\n1,2,3", ":1: expected a shape"),
        ("up,8,8,8\ndown,8,8,8", ":1: expected a shape"),
        ("m,n,k,M\n1,2,3,4", ":1: two columns give m"),
        ("m;n;k\n1.024;2;3", ":2: .*may mark thousands"),
        ('m,n,k,note\n1,2,3,"a\n4,5,6,b', ":2: a quotation mark is never closed"),
        ("m,n,k\n#DIV/0!,2,3\n1,2,3", ":2: expected a whole number"),
        ("#N/A,2,3\n1,2,3", ":1: expected a whole number"),
        ("A title\nm,n,k", "no shapes"),
    ],
)
def test_a_size_file_that_could_be_misread_names_its_line(text, message, tmp_path):
    with pytest.raises(Error, match=message):
        shapes_in(text, tmp_path)


def test_a_target_is_named_or_refused():
    assert parse_options(["--target=sm_80"]).target == "sm_80"
    with pytest.raises(Error, match=r"--target=sm_70: .*sm_80"):
        parse_options(["--target=sm_70"])


def test_a_comma_in_a_cell_is_part_of_a_number(tmp_path):
    (tmp_path / "t").write_text('m,beta\n"1,024","0,5"\n')
    (found,) = requests("--testlist-file", tmp_path / "t")
    assert found.arguments == {"m": 1024, "beta": 0.5}
    (tmp_path / "t").write_text("m;beta\n1'024;\u22121 500,5\n")
    (found,) = requests("--testlist-file", tmp_path / "t")
    assert found.arguments == {"m": 1024, "beta": -1500.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists nothing"),
        ("kernel,m\n", ":1: the test list has a header and no rows"),
        ("sgemm,16\n", ":1: expected a header"),
        ("sgemm,16\nkernel,m\na,1", ":1: expected a header"),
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
