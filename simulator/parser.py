"""PTX text to a syntax tree. It knows the grammar and no instruction."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import SimulationError


class Address(NamedTuple):
    """`[base+offset]`, or `[base, {coordinates}]` for a tensor."""

    base: str
    offset: int
    coordinates: list[str]


Operand = str | Address | list[str]


@dataclass
class Instruction:
    line: int
    text: str
    guard: str | None
    opcode: str
    operands: list[Operand]

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        if len(text) > 120:
            text = f"{text[:80]} ... {text[-35:]}"
        return f"PTX line {self.line} `{text}`"


@dataclass
class Declaration:
    """A variable, a parameter or, with `.reg`, the registers in `names`."""

    space: str
    type: str
    names: list[str]
    alignment: int | None
    count: int | None  # None for an array whose size the launch gives.
    values: list[str]


@dataclass
class Label:
    name: str
    targets: list[str] = field(default_factory=list)  # Of a `.branchtargets` list.


@dataclass
class Scope:
    statements: list["Instruction | Declaration | Label | Scope"] = field(default_factory=list)


@dataclass
class Function:
    name: str
    is_entry: bool
    results: list[Declaration]
    parameters: list[Declaration]
    directives: dict[str, list[int]]  # Such as maxntid.
    body: Scope


@dataclass
class Source:
    variables: list[Declaration]
    functions: dict[str, Function]


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STATEMENT = re.compile(
    r"""\s*(?:
      (?P<open>\{) | (?P<close>\})
    | (?P<label>[\w$%]+)\s*:(?!:)
    | (?P<ignored>\.(?:version|target|address_size|loc|file)\b[^\n]*|\.pragma[^;]*;|;)
    | (?P<header>(?:\.(?:visible|weak|extern)\s+)*\.(?:entry|func)\b[^{;]*)
    | (?P<directive>\.[^;]*);
    | (?P<instruction>[@a-z][^;]*);
    | (?P<junk>\S[^\n]*)
    )""",
    re.VERBOSE,
)
_HEADER = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?(.*)", re.DOTALL
)
_DECLARATION = re.compile(r"((?:\.align\s+\d+\s*|\.\w+\s*)+)([^=]+)(?:=(.*))?", re.DOTALL)
_INSTRUCTION = re.compile(r"(?:@\s*(!?[\w$%]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,]+")
_ADDRESS = re.compile(r"\[([\w$%]+)(?:\+?(-?\w+))?(?:,\{?([^}]*)\}?)?\]")
_SPACES = {"reg", "param", "local", "shared", "global", "const"}


def parse(ptx: str) -> Source:
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), ptx).rstrip()
    functions: dict[str, Function] = {}
    scopes = [Scope()]
    function: Function | None = None
    line, counted = 1, 0
    for match in _STATEMENT.finditer(text):
        kind = match.lastgroup or "junk"
        line += text.count("\n", counted, match.start(kind))
        counted = match.start(kind)
        statement, inside = match[kind], len(scopes) > 1
        statements = scopes[-1].statements
        try:
            if kind == "instruction" and inside:
                statements.append(_instruction(statement, line))
            elif kind == "label" and inside:
                statements.append(Label(statement))
            elif kind == "directive" and statement.startswith(".branchtargets"):
                if not statements or not isinstance(statements[-1], Label):
                    raise ValueError
                statements[-1].targets = _split(statement.removeprefix(".branchtargets"))
            elif kind == "directive":
                statements.append(_declaration(statement))
            elif kind == "header":
                function = _function(statement)
            elif kind == "open" and inside:
                scopes.append(Scope())
                statements.append(scopes[-1])
            elif kind == "open" and function:
                functions[function.name] = function
                scopes.append(function.body)
            elif kind == "close" and inside:
                scopes.pop()
            elif kind != "ignored":
                raise ValueError
        except ValueError:
            raise SimulationError(f"PTX line {line}: cannot parse `{statement[:80]}`") from None
    if len(scopes) > 1:
        raise SimulationError(f"PTX line {line}: the text ends inside a function")
    return Source([s for s in scopes[0].statements if isinstance(s, Declaration)], functions)


def _match(pattern: re.Pattern[str], text: str) -> re.Match[str]:
    match = pattern.search(text)
    if match is None:
        raise ValueError
    return match


def _split(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _function(header: str) -> Function:
    kind, results, name, parameters, tail = _match(_HEADER, header).groups("")
    directives = {
        directive: [int(number) for number in _split(numbers)]
        for directive, numbers in re.findall(r"\.(\w+)([\d\s,]*)", tail)
    }
    return Function(
        name,
        kind == "entry",
        [_declaration(result) for result in _split(results)],
        [_declaration(parameter) for parameter in _split(parameters)],
        directives,
        Scope(),
    )


def _declaration(text: str) -> Declaration:
    qualifiers, declarators, initialiser = _match(_DECLARATION, text).groups("")
    # What follows .ptr describes the memory pointed to, not the variable.
    words = qualifiers.partition(".ptr")[0].replace(".", " ").split()
    (space,) = _SPACES.intersection(words)
    (type_,) = (word for word in words if re.fullmatch(r"pred|b?[busf]\d+(x2)?", word))
    alignment = int(words[words.index("align") + 1]) if "align" in words else None
    values = _split(initialiser.replace("{", "").replace("}", ""))
    declarators, bracket, extent = declarators.strip().removesuffix("]").partition("[")
    count = (int(extent) if extent else len(values) or None) if bracket else 1
    names = []
    for declarator in _split(declarators):
        prefix, _, number = declarator.removesuffix(">").partition("<")
        names += [f"{prefix}{index}" for index in range(int(number))] if number else [prefix]
    return Declaration(space, type_, names, alignment, count, values)


def _instruction(text: str, line: int) -> Instruction:
    guard, opcode, rest = _match(_INSTRUCTION, text).groups()
    operands = [_operand(operand) for operand in _OPERAND.findall("".join(rest.split()))]
    return Instruction(line, text, guard, opcode, operands)


def _operand(text: str) -> Operand:
    if text[0] == "[":
        base, offset, coordinates = _match(_ADDRESS, text).groups("")
        return Address(base, int(offset or "0", 0), _split(coordinates))
    if text[0] in "{(":
        return _split(text[1:-1])
    return text
