"""`--verify-diagnostics`: compares what was reported with the `expected-error` comments."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gemmc.frontend.compile.parsing import DiagnosedError, Diagnostic, Position, Source

_EXPECTATION = re.compile(
    r"expected-(?P<severity>error|warning|remark|note)(?P<regex>-re)? *"
    r"(?:@(?P<where>[+-][0-9]{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)


@dataclass(frozen=True)
class _Expectation:
    written_at: Position
    severity: str
    line: int | None
    text: str
    pattern: re.Pattern[str]

    def matches(self, diagnostic: Diagnostic) -> bool:
        line = diagnostic.position[1] if diagnostic.position else None
        same_place = (self.severity, self.line) == (diagnostic.severity, line)
        return same_place and bool(self.pattern.search(diagnostic.message))


def unmet_expectations(source: Source, reported: list[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and each comment left unanswered."""
    expectations = _read_expectations(source)
    unexpected = [
        Diagnostic(diagnostic.position, f"unexpected {diagnostic.severity}: {diagnostic.message}")
        for diagnostic in reported
        if not any(expectation.matches(diagnostic) for expectation in expectations)
    ]
    return unexpected + [
        Diagnostic(each.written_at, f'expected {each.severity} "{each.text}" was not produced')
        for each in expectations
        if not any(map(each.matches, reported))
    ]


def _read_expectations(source: Source) -> list[_Expectation]:
    lines = enumerate(source.text.split("\n"), 1)
    comments = {number: found for number, line in lines if (found := _EXPECTATION.search(line))}
    expectations = []
    for number, comment in comments.items():
        position = (source.name, number, comment.start() + 1)
        try:
            pattern = _pattern(comment["text"], bool(comment["regex"]))
        except re.error as error:
            raise DiagnosedError(Diagnostic(position, f"invalid regex: {error}")) from None
        line = _designated_line(number, comment["where"], set(comments))
        expectations.append(
            _Expectation(position, comment["severity"], line, comment["text"], pattern)
        )
    return expectations


def _designated_line(line: int, where: str | None, comment_lines: set[int]) -> int | None:
    if where == "unknown":
        return None
    if where not in ("above", "below"):
        return line + int(where or 0)
    while line in comment_lines:
        line += 1 if where == "below" else -1
    return line


def _pattern(text: str, has_regexes: bool) -> re.Pattern[str]:
    """With `-re`, what stands between inner double braces is a regular expression."""
    parts = re.split(r"\{\{(.*?)\}\}", text) if has_regexes else [text]
    pieces = (f"(?:{part})" if odd % 2 else re.escape(part) for odd, part in enumerate(parts))
    return re.compile("".join(pieces))
