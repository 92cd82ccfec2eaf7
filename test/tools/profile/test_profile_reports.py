"""gemm-profile's CSV and JUnit files."""

import csv
import resource
from xml.etree import ElementTree

import pytest

from gemmc import Error
from gemmc.tools.profile.cli.options import parse_options
from gemmc.tools.profile.report.files import Reports
from gemmc.tools.profile.rows import Outcome, Row

HEADER = (
    "Problem,Provider,OperationKind,Operation,Disposition,Status,gemm_kind,m,n,k,A,B,C,D,alpha,"
    "beta,split_k_mode,split_k_slices,batch_count,raster_order,runtime_input_datatype_a,"
    "runtime_input_datatype_b,use_pdl,enable_sm90_mixed_dtype_shuffle_test,swizzle_size,op_class,"
    "accum,cta_m,cta_n,cta_k,cluster_m,cluster_n,cluster_k,cluster_m_fallback,cluster_n_fallback,"
    "cluster_k_fallback,stages,warps_m,warps_n,warps_k,inst_m,inst_n,inst_k,min_cc,max_cc,Bytes,"
    "Flops,Flops/Byte,Runtime,GB/s,GFLOPs"
)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*words, name="kernel", disposition="passed", operation="gemm"):
    reports = Reports(parse_options([*words]), [operation])
    reports.add(Row(1, "gemmc", operation, name, {"alpha": "-1.5"}, Outcome(disposition), 2, 5))
    return reports


@pytest.mark.parametrize(
    ("given", "operation", "written"),
    [
        ("out.csv", "gemm", "out.gemm.csv"),
        ("out", "grouped_gemm", "out.grouped_gemm.csv"),
        ("run.csv.1", "gemm", "run.csv.1.gemm.csv"),
        ("a.csv/b.csv_old.csv", "gemm", "a.csv/b.csv_old.gemm.csv"),
        ("a.csv/b", "gemm", "a.csv/b.gemm.csv"),
    ],
)
def test_the_files_name(given, operation, written, tmp_path):
    (tmp_path / "a.csv").mkdir()
    assert report(f"--output={given}", operation=operation).written == [written]
    assert (tmp_path / written).is_file()


def test_numbered_runs_keep_their_own_files(tmp_path):
    for number in "12":
        report(f"--output=r.csv.{number}", f"--junit-output=r.junit.xml.{number}", name=number * 9)
    texts = [path.read_text() for path in tmp_path.iterdir()]
    assert sorted("1" * 9 in text for text in texts) == [False, False, True, True]


@pytest.mark.parametrize("flag", ["--output=o", "--junit-output=o"])
def test_a_full_disk_leaves_a_report_whole(flag, tmp_path):
    reports = report(flag)
    (path,) = tmp_path.iterdir()
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 20, limits[1]))
    try:
        with pytest.raises(Error, match=f"{path.name}: cannot write it"):
            reports.add(Row(2, "gemmc", "gemm", "other", {}, Outcome("passed")))
        with pytest.raises(Error, match=f"{path.name}: cannot write it"):
            report(flag, name="long" * 50)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


def test_append_adds_rows_under_one_header_and_never_under_another(tmp_path):
    path = tmp_path / "o.gemm.csv"
    report("--output=o", "--append")
    path.write_text(path.read_text().strip())
    report("--output=o", "--append")
    header, *rows = path.read_text().splitlines()
    assert header == HEADER
    assert rows == [f"1,gemmc,gemm,kernel,passed,success{',' * 9}-1.5{',' * 31}2,5,2,,,"] * 2
    with pytest.raises(Error, match="other columns"):
        report("--output=o", "--append", "--tags=a:b")
    assert len(path.read_text().splitlines()) == 3


def test_tags_and_names_stay_text(tmp_path):
    odd = 'a,"b"\r\n<c>&]]>\x01é'
    tags = f"--tags=one:=1+1,two:{odd},@three:-2"
    reports = report("--output=o", "--junit-output=o.xml", tags, name="+f", disposition="incorrect")
    with open(tmp_path / "o.gemm.csv", newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert [row[x] for x in ("one", "two", "'@three", "Operation")] == ["'=1+1", odd, "-2", "'+f"]

    reports.add(Row(2, "gemmc", "gemm", "other", {}, Outcome("passed")))
    first, second = ElementTree.parse(tmp_path / "o.gemm.junit.xml").getroot()
    assert first.get("name").startswith(f"=1+1_{odd}_-2_gemm_+f".replace("\x01", r"\x01"))
    assert (first.find("failure").get("message"), second.find("failure")) == ("incorrect", None)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--output=missing/o", "no folder 'missing'"), ("--tags=m:1", "already has a column 'm'")],
)
def test_a_report_that_could_not_be_kept_is_refused_at_once(flag, message):
    with pytest.raises(Error, match=message):
        Reports(parse_options([flag]), ["gemm"])
