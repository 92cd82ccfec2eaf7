"""Reads a command as `Options`, with every spelling that cutlass_profiler takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple, get_type_hints

from gemmc.dialect.hardware.targets import find_target
from gemmc.dialect.plan.config import Preset
from gemmc.runtime.errors import Error
from gemmc.tools.calibrate.kinds import KINDS
from gemmc.tools.command_line import Parser, parse_config
from gemmc.tools.profile.cli import list_files
from gemmc.tools.profile.cli.sweep_flags import (
    ARGUMENT_NAMED,
    ARGUMENTS,
    BLOCK_SCALED,
    BLOCKWISE,
    GEMM,
    GROUPED,
    SPARSE,
    normal,
    parse_argument,
)
from gemmc.tools.profile.cli.values import (
    BOOLEANS,
    Distribution,
    boolean,
    integer,
    items,
    list_of,
    lookup,
    non_negative,
    one_of,
    parse_distribution,
    positive,
    suggestion,
    warn,
)

GEMMC, CUBLAS = "gemmc", "cuBLAS"

_OPERATIONS = {name: name for name in (GEMM, GROUPED, BLOCKWISE, BLOCK_SCALED, SPARSE)}
_LACKING = {
    "conv": "convolution",
    **dict.fromkeys(("rank", "trmm", "symm"), "symmetric or triangular products"),
    **dict.fromkeys(("planar", "complex"), "complex products"),
}
_PROVIDERS = ("gemmc", "cutlass", "cublas", "cudnn", "host", "device", "none")


class Flag(NamedTuple):
    parse: Callable[[str], Any]
    help: str
    aliases: tuple[str, ...] = ()


def _operation(text: str) -> str:
    word = text.lower().replace("_", "").replace("-", "")
    for start, what in _LACKING.items():
        if word.startswith(start):
            raise Error(f"gemmc has no {what}; the operations are {', '.join(_OPERATIONS)}")
    known = {name.replace("_", ""): name for name in _OPERATIONS} | {"sparsegemm": SPARSE}
    return known.get(word) or lookup(text, _OPERATIONS, "operation")


def _providers(text: str) -> tuple[str, ...]:
    names = list_of(one_of(*_PROVIDERS))(text)
    if others := [name for name in names if name not in _PROVIDERS[:3]]:
        warn(f"only gemmc and cuBLAS are timed, not {', '.join(others)}")
    return (GEMMC, CUBLAS) if "cublas" in names else (GEMMC,)


def _kinds(text: str) -> list[str]:
    return list_of(one_of(*KINDS))(text)


def _references(text: str) -> bool:
    names = set(list_of(one_of(*_PROVIDERS))(text)) - {"none"}
    if names - {"host"}:
        warn("the one reference is the host's, in float64, whatever --verification-providers says")
    return bool(names)


def _no_effect(parse: Callable[[str], Any], usual: object, note: str) -> Flag:
    def check(text: str) -> None:
        if parse(text) != usual:
            warn(note)

    return Flag(check, f"has no effect: {note}")


def _device(text: str) -> int:
    if len(items(text)) > 1:
        raise Error("one GPU is profiled at a time; run once for each")
    return integer(items(text)[0])


def _target(text: str) -> str:
    return find_target(text).name


def _path(text: str) -> str:
    if not text:
        raise Error("expected a file's path")
    return text


def _tags(text: str) -> tuple[tuple[str, str], ...]:
    """A piece without a colon continues the value before it, which may so hold commas."""
    tags: list[tuple[str, str]] = []
    for piece in text.split(","):
        column, colon, value = piece.partition(":")
        if colon and column:
            tags.append((column, value))
        elif tags:
            tags[-1] = tags[-1][0], f"{tags[-1][1]},{piece}"
        else:
            raise Error("expected column:value, or a list of them")
    return tuple(tags)


def _switch(text: str, *aliases: str) -> Flag:
    return Flag(boolean, text, aliases)


_MODES = one_of("profile", "dry_run", "trace", dry="dry_run", enumerate="dry_run")
_FIRST_ALGORITHM = "cuBLAS runs the first algorithm that its heuristic offers"


@dataclass(frozen=True)
class Options:
    """The flags that hold for a whole run. A field's name is its flag.

    `input` is the user's function, and `sweep` the values of each argument that was given.
    """

    input: str = ""
    sweep: dict[str, Sequence[Any]] = field(default_factory=dict)

    mode: Annotated[str, Flag(_MODES, "profile, dry_run, enumerate or trace")] = "profile"
    operation: Annotated[
        Sequence[str], Flag(list_of(_operation), ", ".join(_OPERATIONS), ("function",))
    ] = ()
    device_info: Annotated[bool, _switch("describe the device, and stop")] = False
    check_gpu: Annotated[bool, _switch("check the GPU's native kernels, and stop")] = False
    calibrate: Annotated[bool, _switch("fit the cost model to this GPU, and stop")] = False
    calibration_seconds: Annotated[int, Flag(positive, "about how long that times kernels")] = 240
    calibration_kinds: Annotated[
        Sequence[str], Flag(_kinds, "the kinds of work that it times")
    ] = ()

    kernels: Annotated[Sequence[str], Flag(items, "names or patterns", ("operation_names",))] = ()
    kernels_file: Annotated[Sequence[str], Flag(list_files.read_patterns, "a file of those")] = ()
    ignore_kernels: Annotated[Sequence[str], Flag(items, "patterns to leave out")] = ()
    testlist_file: Annotated[str, Flag(_path, "a CSV file: a kernel, then arguments")] = ""
    config: Annotated[Preset | None, Flag(parse_config, "presets, as gemm-opt takes")] = None

    devices: Annotated[int | None, Flag(_device, "the GPU's number", ("device",))] = None
    target: Annotated[str, Flag(_target, "such as sm_89")] = ""
    compute_capability: Annotated[int, Flag(positive, "the target, as a number such as 89")] = 0
    llc_capacity: Annotated[int, Flag(integer, "L2's size in KiB, for rotating buffers")] = 0
    sm_count: Annotated[int, Flag(integer, "the most SMs that a product takes")] = 0

    initialization_enabled: Annotated[bool, _switch("else zeros", "initialization")] = True
    initialization_provider: Annotated[
        None, _no_effect(one_of("host", "device"), "host", "data is drawn on the host")
    ] = None
    seed: Annotated[int, Flag(integer, "of the data, and of random sizes")] = 2019
    dist: Annotated[
        Distribution | None, Flag(parse_distribution, "such as uniform,min:0,max:3,scale:-1")
    ] = None

    profiling_enabled: Annotated[bool, _switch("time the kernels")] = True
    warmup_iterations: Annotated[int, Flag(integer, "launches before timing")] = 10
    profiling_iterations: Annotated[int, Flag(integer, "timed launches; 0 goes by time")] = 100
    profiling_duration: Annotated[float, Flag(non_negative, "that time, in ms")] = 10
    min_iterations: Annotated[int, Flag(positive, "the fewest launches in that time")] = 10
    sleep_duration: Annotated[float, Flag(non_negative, "ms of rest before timing")] = 50
    workspace_count: Annotated[int, Flag(integer, "copies of the tensors; 0 outgrows L2")] = 0
    allocations: Annotated[
        None, _no_effect(str, None, "--workspace-count sets how many buffers there are")
    ] = None
    use_cuda_graphs: Annotated[bool, _switch("else the host's cost of a launch counts")] = True
    providers: Annotated[Sequence[str], Flag(_providers, "gemmc (or cutlass), cublas")] = (GEMMC,)

    enable_kernel_performance_search: Annotated[
        bool, _switch("time the best candidates, and remember the winner", "tune")
    ] = False
    enable_best_kernel_for_fixed_shape: Annotated[bool, _switch("the same")] = False
    candidates: Annotated[int, Flag(positive, "how many configs a search tries")] = 16
    explain: Annotated[bool, _switch("show why a config was chosen")] = False
    library_algo_mode: Annotated[
        None, _no_effect(one_of("default", "matching", "best"), "default", _FIRST_ALGORITHM)
    ] = None
    library_algos: Annotated[None, _no_effect(str, None, _FIRST_ALGORITHM)] = None

    verification_enabled: Annotated[bool, _switch("check results before timing")] = True
    verification_required: Annotated[bool, _switch("fail if a row is not verified")] = False
    verification_providers: Annotated[bool, Flag(_references, "host, or none")] = True
    epsilon: Annotated[float | None, Flag(non_negative, "compare as CUTLASS does")] = None
    nonzero_floor: Annotated[float | None, Flag(non_negative, "likewise")] = None
    save_workspace: Annotated[
        str, Flag(one_of("never", "incorrect", "always"), "never, incorrect or always")
    ] = "never"

    output: Annotated[str, Flag(_path, "out.csv is written as out.gemm.csv")] = ""
    append: Annotated[bool, _switch("add to that file")] = False
    junit_output: Annotated[str, Flag(_path, "out is written as out.gemm.junit.xml")] = ""
    plot: Annotated[str, Flag(_path, "an image of the sweep, such as out.png")] = ""
    tags: Annotated[Sequence[tuple[str, str]], Flag(_tags, "column:value, as first columns")] = ()
    verbose: Annotated[bool, _switch("report each row on the screen")] = True
    report_not_run: Annotated[bool, _switch("also report problems without a kernel")] = False
    sort_results_flops_per_sec: Annotated[bool, _switch("sort the printed CSV")] = False
    sort_results_flops_per_byte: Annotated[bool, _switch("likewise", "sort-results")] = False
    print_kernel_before_running: Annotated[bool, _switch("name each kernel first")] = False
    error_on_no_match: Annotated[bool, _switch("always on")] = True
    error_if_nothing_is_profiled: Annotated[bool, _switch("always on")] = True

    @property
    def patterns(self) -> list[str]:
        return [*self.kernels, *self.kernels_file]

    @property
    def searches(self) -> bool:
        return self.enable_kernel_performance_search or self.enable_best_kernel_for_fixed_shape

    @property
    def runs(self) -> bool:
        return self.mode != "dry_run"

    @property
    def verifies(self) -> bool:
        return self.verification_enabled and self.verification_providers

    @property
    def times(self) -> bool:
        return self.profiling_enabled and self.mode == "profile"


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
_CALIBRATION_FLAGS = {"calibrate", "calibration_seconds", "calibration_kinds", "devices", "seed"}
# The flags of cutlass_profiler's other operations.
_LACKING_FLAGS = {
    r"[hwrspqgtz]|groups|(pad|stride|dilation)_[dhw]|(input|filter|output)_[a-z]|activation|filter"
    r"|conv_(kind|mode)|iterator_algorithm|eq_gemm_provider": "convolution",
    r"(rank_k|trmm|symm)_kind|(blas|fill|side)_mode|diag_type": "symmetric or triangular products",
    r"e": "a choice of the metadata's type",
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
        with list_files.located(f"{spelled(name)}={texts[name]}"):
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
    for pattern, what in _LACKING_FLAGS.items():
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
    if "calibration_seconds" in given and not options.calibrate:
        raise Error("--calibration-seconds sizes a calibration; add --calibrate")
    if "calibration_kinds" in given and not options.calibrate:
        raise Error("--calibration-kinds narrows a calibration; add --calibrate")
    if options.calibrate and (others := sorted(given - _CALIBRATION_FLAGS)):
        found = "an input" if others[0] == "input" else spelled(others[0])
        raise Error(f"--calibrate chooses its own problems, and cannot take {found}")
    if options.check_gpu and given - {"check_gpu", "devices"}:
        raise Error("--check-gpu chooses its own kernels, and takes only --devices")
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
