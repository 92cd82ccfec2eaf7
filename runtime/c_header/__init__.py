"""Writes a kernel as one C header, which needs only the CUDA driver.

`support.h.in` follows the launch ABI for any kernel. The rest of the header is the kernel's
description, with a C function wherever that has expressions.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace
from importlib import resources
from string import Template

from gemmc.runtime.c_header import syntax
from gemmc.runtime.c_header.parameters import Parameters
from gemmc.runtime.c_header.variants import variant_table
from gemmc.runtime.errors import Error
from gemmc.runtime.format import kernel_file
from gemmc.runtime.format.description import Program
from gemmc.runtime.kernel import Kernel

__all__ = ["c_header"]

# As in support.h.in.
_MAX_RANK, _MAX_VARIANTS, _MAX_LAUNCHES = 8, 8, 64


def c_header(kernel: Kernel, *, name: str | None = None) -> str:
    """Defines `gemmc_<name>_load`, `gemmc_<name>_workspace_bytes` and `gemmc_<name>_launch`.

    The name is the kernel's by default. Headers that meet in one file need different ones.
    """
    if not isinstance(kernel, Kernel):
        raise Error(f"c_header takes a compiled kernel; got {type(kernel).__name__}")
    if name is not None and not (
        isinstance(name, str) and name and syntax.identifier(name) == name
    ):
        raise Error(f"a header's name has only ASCII letters, digits and '_'; got {name!r}")
    program = replace(kernel.program, name=name or kernel.name)
    _check_limits(program)
    prefix, parameters = f"gemmc_{syntax.identifier(program.name)}", Parameters(program.signature)
    slots = (sum(len(launch.parameters) for launch in v.launches) for v in program.variants)
    # Only the very same header is skipped the second time. Another of that name is an error.
    digest = hashlib.sha256(kernel_file.encode(program, kernel.max_sms)).hexdigest()[:16]
    return Template(_template("kernel")).substitute(
        title=syntax.identifier(program.name),
        targets=", ".join(dict.fromkeys(variant.target for variant in program.variants)),
        parameter_notes="\n".join(parameters.notes()),
        support=_template("support"),
        guard=f"GEMMC_KERNEL_{digest.upper()}",
        prefix=prefix,
        variants="\n\n".join(variant_table(prefix, program.variants, parameters.all)),
        variant_count=len(program.variants),
        parameters=parameters.declarations(),
        names=", ".join(parameters.names),
        parameter_count=len(parameters.all),
        reading="\n".join(f"  {line}" for line in parameters.reading()),
        overlaps="\n".join(f"  {line}" for line in parameters.overlaps()),
        slot_count=max(1, *slots),
        max_sms=kernel.max_sms or 0,
    )


def _template(name: str) -> str:
    return resources.files(__name__).joinpath(f"{name}.h.in").read_text()


def _check_limits(program: Program) -> None:
    launches = [variant.launches for variant in program.variants]
    if any(launch.table for each in launches for launch in each):
        raise Error(f"{program.name} runs a table of problems, which a C header cannot launch")
    parameters = program.signature.arguments + program.signature.results
    for count, what, limit in (
        (
            max(max(len(p.shape or ()), len(p.axes)) for p in parameters),
            "axes in an array",
            _MAX_RANK,
        ),
        (len(launches), "variants", _MAX_VARIANTS),
        (max(map(len, launches)), "launches in a variant", _MAX_LAUNCHES),
    ):
        if count > limit:
            raise Error(f"{program.name} has {count} {what}; a C header takes up to {limit}")
