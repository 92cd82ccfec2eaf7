"""The one place that reads a user's MLIR text."""

from __future__ import annotations

import bisect
import difflib
import math
import re
import sys
import unicodedata
from dataclasses import dataclass, replace
from functools import partial

import charset_normalizer
from mlir import ir

from gemmc.dialect.context import create_context
from gemmc.dialect.ir.definition import REQUIRED, Attribute, Op, Operand, Operands, Result
from gemmc.dialect.ir.diagnostics import MLIRError, position_of
from gemmc.dialect.ir.limits import MAX_FILE_BYTES, MAX_NESTING_DEPTH
from gemmc.dialect.ir.scf_builder import walk
from gemmc.dialect.verify.function import verify
from gemmc.frontend.compile.isolation import Crash, is_isolated, run_isolated
from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file

Position = tuple[str, int, int]

# What the bindings call text that came from a string.
_UNNAMED = "-"
# Latin-1 takes whatever the others cannot. What we read is ASCII outside its comments and labels.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_STRING_OR_COMMENT = r'"(?:\\.|[^"\\\n])*"?|//.*'
_BRACKET = re.compile(rf"{_STRING_OR_COMMENT}|->|<=|(?P<open>[(\[{{<])|(?P<close>[)\]}}>])")
_ESCAPE = re.compile(rb"\\(?:([0-9A-Fa-f]{2})|.)")
_STABLEHLO_OP = re.compile(rf'(?P<op>=\s*"?(?:stablehlo|chlo)\.\w)|{_STRING_OR_COMMENT}')
_CUSTOM_FORM = re.compile(rf"{_STRING_OR_COMMENT}|(?<![\w.%@#!$-])(gemm\.\w+)(?![\w.]|\s*[=,}}])")


@dataclass(frozen=True)
class Source:
    """Clean text, and the name that errors give it."""

    name: str
    text: str

    def position(self, offset: int) -> Position:
        line_start = self.text.rfind("\n", 0, offset) + 1
        return self.name, self.text.count("\n", 0, offset) + 1, offset - line_start + 1

    def line(self, number: int) -> str:
        lines = self.text.split("\n")
        return lines[number - 1] if 0 < number <= len(lines) else ""


@dataclass(frozen=True)
class Diagnostic:
    position: Position | None
    message: str
    severity: str = "error"

    def __str__(self) -> str:
        prefix = "{}:{}:{}: ".format(*self.position) if self.position else ""
        return f"{prefix}{self.severity}: {self.message}"


class DiagnosedError(Error):
    """An error with the notes that go with it."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        self.diagnostics = diagnostics
        super().__init__("\n".join(map(str, diagnostics)))


def read_file(path: str, limit: int = MAX_FILE_BYTES) -> bytes:
    """`-` is standard input. Stops one byte past `limit`, as a pipe or a device may never end."""
    try:
        if path == "-":
            return sys.stdin.buffer.read(limit + 1)
        with open(path, "rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise Error(f"{path}: error: cannot read the input: {error.strerror}") from None


def text_of(data: bytes) -> str:
    """A user's file as text, in which each line ends in a line feed."""
    # Code and numbers look like no language, so validity decides, and the sample is the least.
    match = charset_normalizer.from_bytes(
        data.removeprefix("\ufeff".encode()),  # It may head a file that is not all UTF-8.
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_ENCODINGS,
        preemptive_behaviour=False,
    ).best()
    return re.sub(r"\r*\n|\r", "\n", str(match).replace("\ufeff", ""))


def decode(data: str | bytes, name: str) -> Source:
    """Refuses what is not MLIR text."""
    if len(data) > MAX_FILE_BYTES:
        raise Error(f"{name}: error: the input is over the limit of {MAX_FILE_BYTES:,} bytes")
    if isinstance(data, str):
        data = data.encode(errors="replace")
    if data.startswith(b"ML\xefR"):
        raise Error(f"{name}: error: the input is MLIR bytecode; only MLIR text is read")
    if kernel_file.is_kernel_file(data):
        raise Error(
            f"{name}: error: the input is a compiled kernel, not MLIR text; "
            "gemm-run and gemmc.runtime.load read those"
        )
    source = Source(name, text_of(data))
    if control := _CONTROL_CHARACTER.search(source.text):
        message = f"the input is not MLIR text: it holds the binary byte {ord(control[0]):#04x}"
        raise DiagnosedError(Diagnostic(source.position(control.start()), message))
    if not source.text.strip():
        raise Error(f"{name}: error: the input is empty; expected MLIR text")
    return source


def parse_module(source: Source, context: ir.Context | None = None) -> ir.Module:
    """Parses and verifies. Whatever the text holds, the worst outcome is an `Error`.

    StableHLO comes out as linalg.
    """
    context = context or create_context()
    unclosed = _scan_brackets(source)
    _check_escapes(source)
    name = source.name
    if not context.allow_unregistered_dialects and _is_stablehlo(source):
        source = _as_linalg(source)
    _try_in_child(source, context)
    try:
        module = ir.Module.parse(source.text, context)
    except MLIRError as error:
        _explain_types(source, context)
        first, *rest = diagnostics_of(error, source.name) or [_explain_silence(source)]
        # The parser adds an error for each construct that it was in the middle of.
        notes = (replace(diagnostic, severity="note") for diagnostic in rest)
        raise DiagnosedError(_clarify(first, source, unclosed), *notes) from None
    _name_and_verify(module, name)
    return module


def diagnostics_of(error: MLIRError, name: str) -> list[Diagnostic]:
    """MLIR's errors and their notes, less the note that repeats the op in generic form."""
    found = []
    for info in error.error_diagnostics:
        for severity, item in [("error", info), *(("note", note) for note in info.notes)]:
            position = position_of(item.location)
            if position and position[0] == _UNNAMED:
                position = (name, *position[1:])
            try:
                message = item.message
            except UnicodeDecodeError as undecodable:
                message = undecodable.object.decode(errors="replace")
            if not message.startswith("see current operation"):
                found.append(Diagnostic(position, message, severity))
    return found


def did_you_mean(name: str, known: list[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def _scan_brackets(source: Source) -> int | None:
    """Refuses deep nesting, which overflows the parser's stack. Finds a bracket left open."""
    opened: list[int] = []
    for token in _BRACKET.finditer(source.text):
        if token["close"]:
            del opened[-1:]
        elif token["open"]:
            opened.append(token.start())
            if len(opened) > MAX_NESTING_DEPTH:
                message = f"brackets nest deeper than the limit of {MAX_NESTING_DEPTH}"
                raise DiagnosedError(Diagnostic(source.position(token.start()), message))
    return opened[-1] if opened else None


def _check_escapes(source: Source) -> None:
    """A string may spell any bytes, but the bindings can only hand over those that are UTF-8."""

    def byte_of(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else escape[0]

    for token in re.finditer(_STRING_OR_COMMENT, source.text):
        try:
            if token[0].startswith('"'):
                _ESCAPE.sub(byte_of, token[0].encode()).decode()
        except UnicodeDecodeError as error:
            byte = error.object[error.start]
            message = f"this string is not UTF-8: it escapes the stray byte \\{byte:02X}"
            raise DiagnosedError(Diagnostic(source.position(token.start()), message)) from None


def _is_stablehlo(source: Source) -> bool:
    return "hlo." in source.text and any(x["op"] for x in _STABLEHLO_OP.finditer(source.text))


def _as_linalg(source: Source) -> Source:
    """In a child process, since jaxlib's MLIR may abort as ours does."""
    job = partial(_convert, source.text)
    converted = run_isolated(job, "converting StableHLO", fork=is_isolated())
    if isinstance(converted, Diagnostic):
        file, line, column = converted.position or (_UNNAMED, 1, 1)
        position = source.name if file == _UNNAMED else file, line, column
        raise DiagnosedError(replace(converted, position=position))
    return Source(f"{source.name} (as linalg)", converted)


def _convert(text: str) -> str | Diagnostic:
    try:
        from gemmc.frontend.compile.stablehlo import ConversionError, to_linalg
    except ImportError:
        advice = "pip install --upgrade jaxlib"
        return Diagnostic(None, f"reading StableHLO needs jaxlib 0.10 or later: {advice}")
    try:
        return to_linalg(text)
    except ConversionError as error:
        return Diagnostic(error.position, error.message)


def _try_in_child(source: Source, context: ir.Context) -> None:
    """MLIR's parser aborts on some typos, such as `array<index: 1>`."""

    def crash_on(text: str) -> Crash | None:
        # An isolated job has no threads, so it can fork, and its child can use its context.
        job = partial(_try, text, context if is_isolated() else None)
        try:
            run_isolated(job, "parsing", fork=is_isolated())
        except Crash as crash:
            return crash
        return None

    if crash := crash_on(source.text):
        # The parser reads in order, so the shortest prefix that kills it ends on the typo.
        lines = source.text.split("\n")
        index = bisect.bisect_left(
            range(len(lines) - 1),
            True,
            key=lambda last: bool(crash_on("\n".join(lines[: last + 1]))),
        )
        column = len(lines[index]) - len(lines[index].lstrip()) + 1
        message = f"MLIR's parser aborts here; look for a typo ({crash.cause})"
        raise DiagnosedError(Diagnostic((source.name, index + 1, column), message))


def _try(text: str, context: ir.Context | None) -> None:
    """Parses as `parse_module` will, and as `_explain_types` will if that fails."""
    context = context or create_context()
    if _parse_quietly(text, context) is None:
        _parse_quietly(text, _untyped(context))


def _parse_quietly(text: str, context: ir.Context) -> ir.Module | None:
    context.attach_diagnostic_handler(lambda _: True)
    try:
        return ir.Module.parse(text, context)
    except MLIRError:
        return None


def _untyped(like: ir.Context) -> ir.Context:
    context = create_context(typed=False)
    context.allow_unregistered_dialects = like.allow_unregistered_dialects
    return context


def _explain_types(source: Source, context: ir.Context) -> None:
    """Raises the verifier's error if IRDL refused a type: IRDL's own names no op and no operand."""
    if module := _parse_quietly(source.text, _untyped(context)):
        _name_and_verify(module, source.name)


def _name_and_verify(module: ir.Module, name: str) -> None:
    with module.context:
        _name_locations(module.operation, name)
        verify(module.operation)


def _explain_silence(source: Source) -> Diagnostic:
    """An IRDL op in custom form fails with no diagnostic at all."""
    for token in _CUSTOM_FORM.finditer(source.text):
        if token[1] in Op.registry:
            form = _generic_form(Op.registry[token[1]])
            message = f"'{token[1]}' has no custom form; write it in generic form: {form}"
            return Diagnostic(source.position(token.start()), message)
    return Diagnostic((source.name, 1, 1), "MLIR cannot parse this text, and gives no reason")


def _generic_form(op: type[Op]) -> str:
    operands = [field.name for field in op.fields_of((Operand, Operands))]
    required = [field for field in op.fields_of(Attribute) if field.default is REQUIRED]
    attributes = ", ".join(f"{field.name} = ..." for field in required)
    results = ", ".join("type" for _ in op.fields_of(Result))
    return (
        f'"{op.OPERATION_NAME}"({", ".join(f"%{name}" for name in operands)}) '
        + (f"{{{attributes}}} " if attributes else "")
        + f": ({', '.join('type' for _ in operands)}) -> {results or '()'}"
    )


def _clarify(error: Diagnostic, source: Source, unclosed: int | None) -> Diagnostic:
    if unknown := re.match(r"(?:unregistered operation|custom op) '(gemm\.[^']*)'", error.message):
        hint = did_you_mean(unknown[1], list(Op.registry))
        return replace(error, message=f"unknown op '{unknown[1]}'{hint}")
    if error.position is None or error.position[0] != source.name:
        return error
    _, line, column = error.position
    character = source.line(line).encode()[column - 1 :].decode(errors="ignore")[:1]
    if not character.isascii():
        spelled = f"U+{ord(character):04X} {unicodedata.name(character, '')}".strip()
        return replace(error, message=f"{error.message}: {spelled} is not ASCII")
    if unclosed is not None and line >= source.text.rstrip().count("\n") + 1:
        bracket, opened_on = source.text[unclosed], source.position(unclosed)[1]
        hint = f"the input ends inside the '{bracket}' of line {opened_on}: is it cut short?"
        return replace(error, message=f"{error.message}; {hint}")
    return error


def _name_locations(root: ir.Operation, name: str) -> None:
    """`Module.parse` takes no file name, so it is put in afterwards."""

    def named(location: ir.Location) -> ir.Location:
        if location.is_a_file() and location.filename == _UNNAMED:
            return ir.Location.file(name, location.start_line, location.start_col)
        return location

    for op in (root, *(each.operation for each in walk(root.opview))):
        op.location = named(op.location)
        for region in op.regions:
            for block in region:
                for argument in block.arguments:
                    argument.set_location(named(argument.location))
