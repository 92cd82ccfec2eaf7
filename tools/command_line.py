"""What the tools share: their common options, and how they fail."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from gemmc.dialect.hardware.targets import TARGETS
from gemmc.dialect.plan.config import FIELDS, Preset, cross, parse_preset
from gemmc.frontend.compile.compiler import check_target
from gemmc.frontend.compile.isolation import Crash, run_isolated
from gemmc.frontend.compile.parsing import did_you_mean
from gemmc.runtime.errors import Error
from gemmc.runtime.support.release import version
from gemmc.tools.launch import INTERRUPTED

AXES = ("m", "n", "k", "batch")


class Parser(argparse.ArgumentParser):
    """Takes long options after one dash or two, as LLVM's tools do."""

    def __init__(self, **settings: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)
        self.add_argument("--version", action=_Version, nargs=0, help="print the version")

    def error(self, message: str) -> NoReturn:
        raise Error(f"{message} (see {self.prog} --help)")

    @property
    def flags(self) -> list[str]:
        return list(self._option_string_actions)

    def parse_with_rest(self, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
        """Also returns the flags that it does not know, in order and without their dashes."""
        known, rest = [], []
        remaining = iter(words)
        for word in remaining:
            flag = re.fullmatch(r"--?([A-Za-z][^=]*)(=.*)?", word, re.DOTALL)
            if word == "--":
                known += [word, *remaining]
            elif not flag or f"-{flag[1]}" in self.flags:
                known.append(word)
            elif f"--{flag[1]}" in self.flags:
                known.append(f"--{word.lstrip('-')}")
            else:
                rest.append(word.lstrip("-"))
        return self.parse_args(known), rest

    def parse_all(self, words: list[str]) -> argparse.Namespace:
        options, rest = self.parse_with_rest(words)
        if rest:
            flag = f"--{rest[0].partition('=')[0]}"
            raise Error(f"unknown option '{flag}'{did_you_mean(flag, self.flags)}")
        return options

    def add_problem_options(self, size_help: str) -> None:
        group = self.add_argument_group("the problem")
        group.add_argument("--target", type=_target, help=f"one of {', '.join(TARGETS)}")
        for axis in AXES:
            group.add_argument(f"--{axis}", type=count, help=size_help.format(axis))
        group.add_argument(
            "--config",
            action=_Config,
            default={},
            help=f"presets such as tile=128x128x64,stages=3; the fields are {', '.join(FIELDS)}",
        )


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"{parser.prog} (gemmc {version()})")
        parser.exit()


class _Config(argparse.Action):
    def __call__(self, parser: Any, options: Any, text: Any, option_string: Any = None) -> None:
        options.config = options.config | parse_config(text)


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more; got '{text}'")
    return int(text)


def _target(name: str) -> str:
    check_target(name)
    return name


def given_sizes(options: argparse.Namespace) -> dict[str, int]:
    return {axis: size for axis in AXES if (size := getattr(options, axis)) is not None}


def parse_config(text: str) -> Preset:
    fields: dict[str, Any] = {}
    for entry in re.split(r"[,\s]+", text.strip()):
        name, _, value = entry.partition("=")
        if not value:
            raise Error(f"--config takes fields such as tile=128x128x64,stages=3; got '{text}'")
        if re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})*", value):
            numbers = tuple(map(int, value.split("x")))
            fields[name] = numbers if len(numbers) > 1 else numbers[0]
        else:
            fields[name] = {"true": True, "false": False}.get(value.lower(), value)
    return parse_preset(fields)


def format_field(value: object) -> str:
    """A config field's value, as `--config` takes it."""
    if isinstance(value, (tuple, list)):
        return cross(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def input_name(path: str) -> str:
    """What errors call the input. MLIR takes only UTF-8, which a path need not be."""
    return "<stdin>" if path == "-" else os.fsencode(path).decode(errors="replace")


def run_tool(name: str, job: Callable[[list[str]], int]) -> int:
    """Runs a tool's whole job in a child, so that even an abort ends in one message."""

    def job_with_output() -> int:
        try:
            try:
                status = job(sys.argv[1:])
            except SystemExit:  # After --help or --version.
                status = 0
            sys.stdout.flush()
        except BrokenPipeError:  # The reader has seen enough, as `head` does.
            return 1
        except OSError as error:
            raise Error(f"{error.filename or 'input or output'}: {error.strerror}") from None
        return status

    # A tool that is told to stop waits until its child has cleaned up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, stream) is None:  # The caller closed it.
            setattr(sys, stream, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))
    try:
        return run_isolated(job_with_output, name, fork=True)
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Error, OSError) as error:
        located = not isinstance(error, Crash) and re.match(r"(.*: )?error: ", str(error))
        with suppress(OSError):
            print(error if located else f"{name}: error: {error}", file=sys.stderr)
        return 1
