"""From the words of a command to `Options`, with every spelling that cutlass_profiler takes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, get_type_hints

from gemmc.runtime.errors import Error
from gemmc.tools.command_line import Parser
from gemmc.tools.profile.cli.list_files import located
from gemmc.tools.profile.cli.options import Flag, Options
from gemmc.tools.profile.cli.sweep_flags import ARGUMENT_NAMED, ARGUMENTS, normal, parse_argument
from gemmc.tools.profile.cli.values import BOOLEANS, boolean, suggestion, warn

DESCRIPTION = """\
Compiles the products that the flags describe, checks them and times them. The flags and the
reports are those of cutlass_profiler.

  gemm-profile --m=16:256:16 --n=4096 --k=4096 --A=f16:row --B=e5m2:column --output=out.csv
  gemm-profile --kernels='*e4m3*' --providers=cublas --enable-kernel-performance-search
  gemm-profile model.py:linear_gelu --m=randlg2:1:8192:20 --plot=sweep.png"""

FLAGS: dict[str, Flag] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
    if hasattr(hint, "__metadata__")
}
_NAMED = ARGUMENT_NAMED | {
    normal(spelling): name for name, flag in FLAGS.items() for spelling in (name, *flag.aliases)
}
_SWITCHES = {
    *("use_pdl", "enable_sm90_mixed_dtype_shuffle_test"),
    *(name for name, flag in FLAGS.items() if flag.parse is boolean),
}
# The flags of cutlass_profiler's other operations.
_LACKING = {
    r"[hwrspqgtz]|groups|(pad|stride|dilation)_[dhw]|(input|filter|output)_[a-z]|activation|filter"
    r"|conv_(kind|mode)|iterator_algorithm|eq_gemm_provider": "convolution",
    r"(rank_k|trmm|symm)_kind|(blas|fill|side)_mode|diag_type": "symmetric or triangular products",
    r"e": "sparse products",
}
_FLAG = re.compile(r"--?([A-Za-z][^=]*)(?:=(.*))?", re.DOTALL)


def parse_options(words: list[str]) -> Options:
    if asked := [word for word in words if word == "-h" or normal(word) in ("help", "version")]:
        _describe().parse_all(asked[:1])
    texts: dict[str, str] = {}
    for name, text in _assignments(words):
        if texts.setdefault(name, text) != text:
            if name == "input":
                raise Error(f"expected at most one input; got '{texts[name]}' and '{text}'")
            warn(f"{spelled(name)} is given twice, so '{texts[name]}' gives way to '{text}'")
            texts[name] = text

    fields: dict[str, Any] = {"input": texts.get("input", ""), "sweep": {}}
    for name in (name for name in (*FLAGS, *ARGUMENTS) if name in texts):
        with located(f"{spelled(name)}={texts[name]}"):
            if name in FLAGS:
                fields[name] = FLAGS[name].parse(texts[name])
            else:
                seed = fields.get("seed", Options.seed)
                fields["sweep"][name] = parse_argument(name, texts[name], seed)
    options = Options(**fields)
    _check_together(options, set(texts))
    return options


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-') if name in FLAGS else name}"


def _assignments(words: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag's name and value, whether `=` or a space joins them."""
    remaining = words[::-1]
    while remaining:
        word = remaining.pop()
        flag = _FLAG.fullmatch(word)
        if not flag:
            yield "input", word
            continue
        name, text = _NAMED.get(normal(flag[1])), flag[2]
        if name is None:
            raise _unknown(flag[1])
        if text is None and name in _SWITCHES:
            follows = bool(remaining) and remaining[-1].lower().partition(",")[0] in BOOLEANS
            text = remaining.pop() if follows else "true"
        elif text is None:
            if not remaining or _FLAG.fullmatch(remaining[-1]):
                raise Error(f"{word} needs a value")
            text = remaining.pop()
        yield name, text


def _unknown(flag: str) -> Error:
    for pattern, what in _LACKING.items():
        if re.fullmatch(pattern, normal(flag)):
            return Error(f"--{flag} is for {what}, which gemmc lacks")
    # All flags share their dashes, which would make any two short ones look alike.
    hint = suggestion(flag, (spelled(name)[2:] for name in (*FLAGS, *ARGUMENTS)))
    return Error(f"unknown flag --{flag}{hint.replace('mean ', 'mean --')} See --help")


def _check_together(options: Options, given: set[str]) -> None:
    if options.verification_required and not (options.verifies and options.runs):
        raise Error("--verification-required was given, but other flags turn verification off")
    if options.target and options.compute_capability:
        raise Error("--target and --compute-capability both name the target; give one")
    if options.dist and not options.initialization_enabled:
        raise Error("--dist was given, but initialization is off")
    if not (options.error_on_no_match and options.error_if_nothing_is_profiled):
        warn("a run in which nothing matches or nothing runs is always an error")
    if "candidates" in given and not options.searches:
        raise Error("--candidates sizes a search; add --enable-kernel-performance-search")
    if options.append and not options.output:
        warn("--append has no effect without --output")


def _describe() -> Parser:
    """A parser that serves only to print the help and the version."""
    usage = "%(prog)s [flags] [file.mlir | module.py:function]"
    parser = Parser(prog="gemm-profile", usage=usage, description=DESCRIPTION)
    sweep = parser.add_argument_group(
        "the sweep",
        "Each takes a list. Integers may be first:last[:step], or\n"
        "rand:min:max:count[:multiple], or randlg2 likewise.",
    )
    for name, argument in ARGUMENTS.items():
        sweep.add_argument(spelled(name), metavar="LIST", help=argument.help)
    general = parser.add_argument_group("the run")
    for name, flag in FLAGS.items():
        default = getattr(Options, name)
        note = f" ({str(default).lower()})" if default and not isinstance(default, tuple) else ""
        metavar = "BOOL" if name in _SWITCHES else "VALUE"
        general.add_argument(spelled(name), metavar=metavar, help=flag.help + note)
    return parser
