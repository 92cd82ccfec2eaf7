import codecs
import re
import threading

import pytest
from hypothesis import given, settings
from support.tools import EXAMPLE, PRODUCT, damaged

from gemmc.dialect.context import create_context
from gemmc.dialect.ir.limits import MAX_FILE_BYTES, MAX_NESTING_DEPTH
from gemmc.frontend.compile import parsing
from gemmc.runtime.errors import Error

CONTEXT = create_context()
KILLS_THE_PARSER = "// A comment.\n  module attributes {a.b = array<index: 1>} {}\n// Another.\n"


def parse(data):
    return parsing.parse_module(parsing.decode(data, "in.mlir"), CONTEXT)


@pytest.mark.parametrize(
    "data",
    [
        "\ufeff" + PRODUCT,
        PRODUCT.encode("utf-8-sig"),
        PRODUCT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + PRODUCT.encode("utf-16-be"),
        PRODUCT.encode("utf-32"),
        PRODUCT.replace("\n", "\r\n"),
        PRODUCT.replace("\n", " // Ends at the CR.\r"),
        (PRODUCT + "// café").encode("cp1252"),
        PRODUCT.encode("utf-8-sig") + "// café".encode("cp1252"),
    ],
    ids=["str-bom", "utf-8", "utf-16", "utf-16-be", "utf-32", "crlf", "cr", "cp1252", "mixed"],
)
def test_encodings_and_line_endings_read_as_clean_text(data):
    def with_locations(module):
        return module.operation.get_asm(enable_debug_info=True)

    assert with_locations(parse(data)) == with_locations(parse(PRODUCT))


@pytest.mark.parametrize(
    "text", ["8\xd78", "矩阵乘法", "é", "∑→⊗ ┌─┐ 😀", "// coding: latin-1 é", "+/v8"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_a_code_page(text, encoding):
    assert parsing.text_of(text.encode(encoding)) == text


def test_any_code_page_leaves_ascii_as_it_is():
    assert parsing.text_of("“8\xd78” €".encode("cp1252")) == "“8\xd78” €"
    text = parsing.text_of("// 行列、積\n".encode("shift_jis") + PRODUCT.encode())
    assert text.partition("\n")[2] == PRODUCT


BAD_INPUTS = {
    "empty": (b" \n", "in.mlir: error: the input is empty"),
    "binary": (b"\x7fELF\x02\x01", "in.mlir:1:5: error: the input is not MLIR text"),
    "kernel": (b"\x89GEMMC\r\n\x01", "in.mlir: error: the input is a compiled kernel"),
    "bytecode": (b"ML\xefR\x0d", "MLIR bytecode"),
    "truncated": (PRODUCT[:-2], "ends inside the '{' of line 1: is it cut short?"),
    "pasted": (PRODUCT.replace("  return", "\xa0 return"), "U+00A0 NO-BREAK SPACE is not ASCII"),
    "escape": (r'module {} loc("\ff")', "in.mlir:1:15: error: this string is not UTF-8"),
    "custom form": (
        PRODUCT.replace('"gemm.matmul"(%a, %b)', "gemm.matmul %a, %b"),
        "in.mlir:2:8: error: 'gemm.matmul' has no custom form; write it in generic form: "
        '"gemm.matmul"(%lhs, %rhs) : (type, type) -> type',
    ),
    "unknown op": (PRODUCT.replace("matmul", "matmull"), "did you mean 'gemm.matmul'?"),
    "unverified": (PRODUCT.replace("f16", "i16"), "in.mlir:2:8: error: 'gemm.matmul'"),
    "abort": (KILLS_THE_PARSER, "in.mlir:2:3: error: MLIR's parser aborts here"),
    "deep": ("module {" * 5000, f"deeper than the limit of {MAX_NESTING_DEPTH}"),
    "large": (b" " * (MAX_FILE_BYTES + 1), f"over the limit of {MAX_FILE_BYTES:,} bytes"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_named(case):
    data, message = BAD_INPUTS[case]
    with pytest.raises(Error, match=re.escape(message)):
        parse(data)


def test_escapes_that_spell_utf_8_are_read():
    module = parse(r'module {} loc("\C3\A9 \\ff") // "\ff"')
    assert module.operation.location.name_str == "é \\ff"


def test_nesting_up_to_the_limit_is_read_and_comments_do_not_count():
    text = f"// {'(' * 500}\n" + "module {" * MAX_NESTING_DEPTH + "}" * MAX_NESTING_DEPTH
    assert str(parse(text)).count("module") == MAX_NESTING_DEPTH


@pytest.mark.parametrize(("name", "reason"), [("absent", "No such file"), ("", "Is a directory")])
def test_unreadable_paths(tmp_path, name, reason):
    with pytest.raises(Error, match=f"cannot read the input: {reason}"):
        parsing.read_file(str(tmp_path / name))


def test_an_abort_is_survived_on_a_thread_of_an_ordinary_process():
    messages = []

    def parse_on_thread():
        with pytest.raises(Error) as caught:
            parsing.parse_module(parsing.Source("in.mlir", KILLS_THE_PARSER.split("\n")[1]))
        messages.append(str(caught.value))

    thread = threading.Thread(target=parse_on_thread)
    thread.start()
    thread.join()
    assert messages[0].startswith("in.mlir:1:3: error: MLIR's parser aborts")


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(damaged(re.sub(r" *//.*\n", "", EXAMPLE.read_text())))
def test_damaged_text_is_read_or_gets_a_located_error(text):
    try:
        module = parse(text)
    except Error as error:
        assert re.match(r"in\.mlir:\d+:\d+: error: ", str(error))
    else:
        assert module.operation.verify()
