"""Reads the files that list kernels, shapes and tests, however an editor or a sheet saved them."""

from __future__ import annotations

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

from gemmc.dialect.workload import Sizes
from gemmc.runtime import files
from gemmc.runtime.errors import Error
from gemmc.tools.profile.values import positive

MAX_FILE_BYTES = 16 * 2**20
_SEPARATORS = ",;\t|"
_NOTHING = re.compile(rf"[\s{_SEPARATORS}\"\x1a]*(#.*)?")
# Excel's way to name the separator.
_SEPARATOR_LINE = re.compile(r'"?sep=."?', re.IGNORECASE)


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{where}: {error}") from None


def read_lines(path: str) -> list[tuple[str, str]]:
    """Each line that holds something, after its place as `file:line`."""
    text = unicodedata.normalize("NFKC", _decoded(files.read_at_most(path, MAX_FILE_BYTES)))
    if "\0" in text:
        raise Error(f"{path}: the file is not text; save it as CSV or as plain text")
    lines = [
        (f"{path}:{number}", line)
        for number, line in enumerate(re.split(r"\r*\n|\r", text.replace("\ufeff", "")), 1)
        if not _NOTHING.fullmatch(line) and not _SEPARATOR_LINE.fullmatch(line.strip())
    ]
    if not lines:
        raise Error(f"{path}: the file lists nothing")
    return lines


def read_table(path: str) -> list[tuple[str, list[str]]]:
    """The cells of each row. The separator is the one that the first row uses most."""
    lines = read_lines(path)
    first = lines[0][1]
    separator = max(_SEPARATORS, key=first.count)
    if separator not in first and " " in first.strip():
        return [(where, line.split()) for where, line in lines]
    reader = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True)
    try:
        return [(lines[reader.line_num - 1][0], [x.strip() for x in cells]) for cells in reader]
    except csv.Error as error:
        raise Error(f"{lines[reader.line_num - 1][0]}: {error}") from None


def one_value(cell: str, is_real: bool) -> str:
    """A comma in a cell belongs to a number, as a spreadsheet writes it, and never makes a list."""
    in_thousands = re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", cell)
    if in_thousands and not is_real:
        return cell.replace(",", "")
    if is_real and not in_thousands and re.fullmatch(r"-?\d+,\d+", cell):
        return cell.replace(",", ".")
    if "," in cell:
        raise Error(f"'{cell}' could mean several things; write one value, without a comma")
    return cell


def read_patterns(path: str) -> list[str]:
    return [word for _, line in read_lines(path) for word in re.findall(r'[^\s,;|"]+', line)]


def read_shapes(path: str) -> tuple[Sizes, ...]:
    """One on each line; or a table's columns m, n and k, in any order and among any others."""
    lines = read_lines(path)
    header = re.findall(r"\w+", lines[0][1].lower())
    if "".join(header) == "mxnxk":
        del lines[0]
    elif {*"mnk"} <= {*header}:
        lines = _named_extents(path)
    if not lines:
        raise Error(f"{path}: the file has a header and no shapes")
    shapes = []
    for where, line in lines:
        with located(where):
            shapes.append(shape(line))
    return tuple(shapes)


def _named_extents(path: str) -> list[tuple[str, str]]:
    (_, header), *rows = read_table(path)
    lines = []
    for where, cells in rows:
        named = dict(zip(map(str.lower, header), cells, strict=False))
        with located(where):
            if any(cells[len(header) :]) or not all(map(named.get, "mnk")):
                raise Error(f"expected a cell under each of m, n and k; got {cells[:8]}")
            extents = [one_value(named[axis], is_real=False) for axis in "mnk"]
        lines.append((where, "x".join(extents)))
    return lines


def shape(text: str) -> Sizes:
    extents = re.findall(rf'[^][\sx\u00d7*"{_SEPARATORS}]+', text.lower())
    if len(extents) != 3:
        raise Error(f"expected a shape such as 64x128x256; got '{text.strip()[:80]}'")
    return Sizes(*map(positive, extents))


def _decoded(data: bytes) -> str:
    # UTF-32's little-endian mark starts with UTF-16's.
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return data.decode("utf-32", errors="replace")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
