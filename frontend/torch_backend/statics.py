"""Takes a jitted call's function and static arguments out of Dynamo, as the objects that they are.

Dynamo's own constants would not do. It takes two closures of one code for the same, and it holds
back what the compiled code has assigned so far, which a trace of the real objects would miss.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch._dynamo import variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew

from gemmc.runtime.weights import Encoding


class Statics(NamedTuple):
    jitted: Any
    instance: Any
    forms: list[Any]
    assigned: set[str | None]
    """The names that await an assignment. None stands for a change to a container."""


def read_statics(context: Any) -> Statics | None:
    """Of the locals of those names in a `comptime` context. None if one is no constant."""
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    seen: dict[int, Any] = {}

    def local(name: str) -> Any:
        return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()

    def guard(variable: Any) -> None:
        variable = variable.realize()
        if type(variable) is variables.UserFunctionVariable and variable.source:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        elif isinstance(variable, variables.CellVariable):  # Of a function made in compiled code.
            variables.VariableTracker.visit(guard, effects.load_cell(variable), seen)

    def real(variable: Any) -> Any:
        variable = variable.realize()
        is_object = isinstance(variable, variables.UserDefinedObjectVariable) and variable.source
        if is_object and variable.python_type() is not Encoding:
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            return variable.value
        variables.VariableTracker.visit(guard, variable, seen)
        return variable.as_python_constant()

    assigned: set[str | None] = set()
    for variable in effects._get_modified_vars():
        if not isinstance(variable.mutation_type, (AttributeMutationNew, ValueMutationNew)):
            assigned.update(effects.store_attr_mutations.get(variable) or [None])
    try:
        forms = [*map(real, local("forms").items)]
        return Statics(real(local("jitted")), real(local("instance")), forms, assigned)
    except NotImplementedError:
        return None
