"""Reads the files that list kernels, shapes and tests, however an editor or a sheet saved them."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from gemmc.dialect.plan.workload import Sizes
from gemmc.frontend.compile.parsing import text_of
from gemmc.runtime.errors import Error
from gemmc.runtime.support import files
from gemmc.tools.profile.cli.values import positive, warn

MAX_FILE_BYTES = 16 * 2**20
_SEPARATORS = ",;\t|"
# Besides empty cells: Markdown's rules and fences, DOS's end of file, and Excel's separator line.
_NOTHING = re.compile(rf'[-=:+\s{_SEPARATORS}"\x1a]*|\s*(```\w*|"?sep=."?)\s*', re.IGNORECASE)
# A spreadsheet's errors, such as #N/A and #REF!, are cells.
_REMARK = re.compile(rf'[\s{_SEPARATORS}"]*#(?!N/A\b|[A-Z/0]+[!?]"?([\t,;|]|$| +\d))')
_LAST_REMARK = re.compile(r"\s#.*")
_TOTAL = re.compile(
    r"(sub-?)?totals?( .*)?|.* total|(sum|average|avg|(geo)?mean|median)( of .*)?"
    r"|summe|gesamt|totale|totaal|合计|合計"
)
_TITLE = re.compile(r'[\s"]*([^\W\d]{3}|\d+[-/.]\d+[-/.]\d+)')
_NOTE = r"\s*(?:\(.*?\)|\[.*?\])"
_EXTENT = re.compile(rf'[^][()\sx\u00d7*"{_SEPARATORS}]+')
# A name such as `n`, `n_out` or `size_n`; and three of them, as in `n, k and m`, `NxKxM` or `nkm`.
_AXIS = r"(?:[a-z]+_)?([mnk])(?:_[a-z]+)?"
_AXES = r"(?:\W|x|and|by|then)*".join([_AXIS] * 3)
_LABEL = r"(?:(?:columns?|format|order|dims|dimensions|shapes?|sizes?)\b(?:[\w ]*[:=])?)?"


class Line(NamedTuple):
    where: str
    text: str

    @property
    def is_remark(self) -> bool:
        return bool(_REMARK.match(self.text))


class Row(NamedTuple):
    """A remark has no cells."""

    line: Line
    cells: list[str]


class Table(NamedTuple):
    header: Row
    rows: list[Row]


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{where}: {error}") from None


def read_lines(path: str) -> list[Line]:
    """Each line that holds something, and its place as `file:line`."""
    text = unicodedata.normalize("NFKC", text_of(files.read_at_most(path, MAX_FILE_BYTES)))
    if "\0" in text:
        raise Error(f"{path}: the file is not text; save it as CSV or as plain text")
    lines = [
        Line(f"{path}:{number}", line)
        for number, line in enumerate(text.split("\n"), 1)
        if not _NOTHING.fullmatch(line)
    ]
    if all(line.is_remark for line in lines):
        raise Error(f"{path}: the file lists nothing")
    return lines


def read_tables(path: str, is_header: Callable[[Row, bool], bool]) -> tuple[list[Row], list[Table]]:
    """The rows above the first header, and a table for each header, so that files may be joined.

    `is_header` is also told if a header is due. One may be a remark, as `numpy.savetxt` writes it,
    if it has a cell for each of the next row's.
    """
    top: list[Row] = []
    tables: list[Table] = []
    lines = iter(read_lines(path))
    remarks: list[Line] = []
    separator = ""
    for line in lines:
        if line.is_remark:
            remarks.append(line)
            continue
        row = _row(line)
        for remark in remarks:
            bare = _row(remark._replace(text=re.sub(r"#+ *", "", remark.text, count=1)))
            if len(bare.cells) == len(row.cells) and is_header(bare, False):
                tables.append(Table(bare, []))
                separator = _separator(line.text)
            else:
                (tables[-1].rows if tables else top).append(Row(remark, []))
        remarks.clear()
        if is_header(row, not tables):
            tables.append(Table(row, []))
            separator = _separator(line.text)
            continue
        row = _row(line, separator, lines)
        if _is_total(row):
            warn(f"{line.where}: the row is taken to sum up others, and is left out")
        else:
            (tables[-1].rows if tables else top).append(row)
    return top, tables


def _is_total(row: Row) -> bool:
    """A note in a later cell may well say "sum" or "mean", so only "total" counts there."""
    labels = [cell.strip(":*_ ").lower() for cell in row.cells if cell]
    return "total" in labels or any(map(_TOTAL.fullmatch, labels[:1]))


def _separator(text: str) -> str:
    """The one that the line uses most, else a space."""
    unquoted = re.sub(r'"[^"]*"', "", text)
    return max(_SEPARATORS, key=unquoted.count) if set(unquoted) & set(_SEPARATORS) else " "


def _row(line: Line, separator: str = "", rest: Iterator[Line] | None = None) -> Row:
    """A quoted cell may go on into the `rest` of the lines."""

    def texts() -> Iterator[str]:
        yield " ".join(line.text.split()) if separator == " " else line.text.strip(" ")
        if rest is not None:
            yield from (f" {each.text}" for each in rest)
            raise csv.Error("a quotation mark is never closed")

    reader = csv.reader(
        texts(), delimiter=separator or _separator(line.text), skipinitialspace=True
    )
    try:
        return Row(line, [cell.strip() for cell in next(reader, [])])
    except csv.Error as error:
        raise Error(f"{line.where}: {error}") from None


def column_name(cell: str) -> str:
    """Without a note in brackets, as in `M (rows)`."""
    return re.sub(rf"(?<=\w){_NOTE}", "", cell).lower()


def one_value(cell: str, is_real: bool) -> str:
    """A comma in a cell belongs to a number, as a spreadsheet writes it, and never makes a list."""
    text = re.sub(r"(?<=\d)[ '\u2019](?=\d{3}\b)", "", cell).replace("\u2212", "-")
    if grouped := re.fullmatch(r"[-+]?[1-9]\d{0,2}(?:,\d{3})+(\.\d+)?", text):
        if grouped[1] or not is_real:
            return text.replace(",", "")
    elif re.fullmatch(r"[-+]?\d+,\d+(e[-+]?\d+)?", text, re.IGNORECASE):
        return text.replace(",", ".")
    if "," in text:
        raise Error(f"'{cell}' could mean several things; write one value, without a comma")
    return text


def read_patterns(path: str) -> list[str]:
    texts = (_LAST_REMARK.sub("", line.text) for line in read_lines(path) if not line.is_remark)
    return [word for text in texts for word in re.findall(r'[^\s,;|"]+', text)]


def read_shapes(path: str) -> tuple[Sizes, ...]:
    """Three sizes on each line; or a table's columns m, n and k, among any others."""
    top, tables = read_tables(path, lambda row, _: {*"mnk"} <= {*map(_axis_named, row.cells)})
    # Above a header, all but shapes is a title.
    rows = [row for row in top if not tables or _is_shape(row) or _stated_order(row.line)]
    shapes = _listed_shapes(rows)
    for header, rows in tables:
        is_plain = _stated_order(header.line)
        shapes += _listed_shapes([header, *rows]) if is_plain else _named_shapes(header, rows)
    if not shapes:
        raise Error(f"{path}: the file has no shapes, such as 64x128x256")
    return tuple(shapes)


def _axis_named(cell: str) -> str:
    return column_name(cell).removeprefix("problem-size::")


def _named_shapes(header: Row, rows: list[Row]) -> list[Sizes]:
    names = list(map(_axis_named, header.cells))
    if twice := [axis for axis in "mnk" if names.count(axis) > 1]:
        raise Error(f"{header.line.where}: two columns give {twice[0]}")
    shapes: list[Sizes] = []
    for index, (line, cells) in enumerate(rows):
        # A plain list may follow the table.
        if _stated_order(line) and all(len(row.cells) <= 3 for row in rows[index:]):
            return shapes + _listed_shapes(rows[index:])
        if not cells:
            continue
        named = dict(zip(names, cells, strict=False))
        with located(line.where):
            if any(cells[len(names) :]) or not all(map(named.get, "mnk")):
                raise Error(f"expected a cell under each of m, n and k; got {cells[:8]}")
            shapes.append(Sizes(*(positive(one_value(named[axis], False)) for axis in "mnk")))
    return shapes


def _listed_shapes(rows: list[Row]) -> list[Sizes]:
    """The sizes are m, n and k, until a line names them in another order."""
    shapes: list[Sizes] = []
    order = ""
    doubt: Line | None = None
    for row in rows:
        line = row.line
        if stated := _stated_order(line):
            order, doubt = stated, None
        elif line.is_remark or (not shapes and _is_title(row, rows)):
            if not order and _mentioned_order(line) not in ("", "mnk"):
                doubt = line
        elif doubt:
            raise Error(
                f"{doubt.where}: the line may mean that the sizes are in the order "
                f"{', '.join(_mentioned_order(doubt))}; put a header such as m,n,k under it"
            )
        elif not shapes and not _is_shape(row):
            raise Error(f"{line.where}: a header must name m, n and k; got {row.cells}")
        else:
            with located(line.where):
                shapes.append(shape(_sizes_text(row), order or "mnk"))
    return shapes


def _stated_order(line: Line) -> str:
    """Such as "nkm", if the line names the three axes and says nothing else."""
    found = re.fullmatch(rf'[\s"#%/]*{_LABEL}[\s"(\[]*{_AXES}\W*', _without_notes(line))
    return "".join(found.groups()) if found and len({*found.groups()}) == 3 else ""


def _mentioned_order(line: Line) -> str:
    """That of a list of the axes within other words, or of three cells that name one each."""
    text = _without_notes(line)
    runs = re.findall(rf"\b{_AXES}\b", text)
    each = ["".join(re.findall(r"\b[mnk]\b(?! *= *\d)", cell)) for cell in re.split("[,;|]", text)]
    return next(("".join(axes) for axes in (*runs, each) if sorted(axes) == [*"kmn"]), "")


def _without_notes(line: Line) -> str:
    return re.sub(rf"(?<=\b[mnk]){_NOTE}|problem-size::", "", line.text.lower())


def _is_shape(row: Row) -> bool:
    """Whether it is meant as one, even if it is mistyped. A date or `Llama 3 8B` is not."""
    words = _EXTENT.findall(_LAST_REMARK.sub("", row.line.text).lower())
    numbers = sum(word.lstrip("+-")[:1].isdigit() for word in words)
    is_text = numbers < 3 and _TITLE.match(row.line.text)
    return bool(row.cells) and 2 * numbers > len(words) and not is_text


def _is_title(row: Row, rows: list[Row]) -> bool:
    """Three words above three numbers are a header that is not understood, and no title."""
    first = next(filter(_is_shape, rows), row)
    return not _is_shape(row) and any(sum(map(bool, x.cells)) != 3 for x in (row, first))


def _sizes_text(row: Row) -> str:
    text = _LAST_REMARK.sub("", row.line.text)
    cells = [cell for cell in _row(row.line._replace(text=text)).cells if cell]
    return " ".join(one_value(cell, False) for cell in cells) if len(cells) == 3 else text


def shape(text: str, order: str = "mnk") -> Sizes:
    extents = _EXTENT.findall(text.lower())
    if len(extents) != 3:
        raise Error(f"expected a shape such as 64x128x256; got '{text.strip()[:80]}'")
    return Sizes(*(positive(extents[order.index(axis)]) for axis in "mnk"))
