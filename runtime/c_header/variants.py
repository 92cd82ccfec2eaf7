"""The C that describes a kernel's variants: their code, their guards and their launches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

from gemmc.runtime.c_header import syntax
from gemmc.runtime.c_header.parameters import REALS
from gemmc.runtime.call.variants import passes, worded
from gemmc.runtime.devices.architectures import sm_number
from gemmc.runtime.dtypes import DTYPES
from gemmc.runtime.errors import Error
from gemmc.runtime.format.description import (
    Expression,
    Launch,
    Module,
    Parameter,
    Scalar,
    TensorMap,
    Variant,
)

# Writes one of a variant's expressions in C.
InC = Callable[[Expression], str]


def variant_table(
    prefix: str, variants: Sequence[Variant], parameters: Sequence[Parameter]
) -> Iterator[str]:
    """Top-level definitions, of which the last is the array `<prefix>_variants`."""
    rows = []
    for number, variant in enumerate(variants):
        stem = f"{prefix}_v{number}"
        yield from _definitions(stem, variant, parameters)
        capability = sm_number(variant.target)
        needs_counters = any(passes(launch, "counters") for launch in variant.launches)
        rows.append(
            f"{{{capability}, {int(variant.target.endswith('a'))}, {int(needs_counters)}, "
            f"{len(variant.launches)}, {stem}_steps, "
            f"{stem}_refusal, {stem}_define, {stem}_workspace}},"
        )
    yield _braced(f"static const gemmc_variant {prefix}_variants[] =", rows) + ";"


def _code(stem: str, module: Module) -> Iterator[str]:
    lines = (f"  {syntax.string(line)}" for line in module.ptx.splitlines(keepends=True) or [""])
    yield f"static const char {stem}_ptx[] =\n" + "\n".join(lines) + ";"
    if module.cubin:
        yield f"static const uint64_t {stem}_cubin[] = {{\n{syntax.words(module.cubin)}\n}};"
    cubin = f"{stem}_cubin" if module.cubin else "NULL"
    yield f"static const gemmc_code {stem} = {{{stem}_ptx, {cubin}}};"


def _definitions(stem: str, variant: Variant, parameters: Sequence[Parameter]) -> Iterator[str]:
    for number, module in enumerate(variant.modules):
        yield from _code(f"{stem}_code{number}", module)

    tests = []
    for assumption in variant.guard:
        refusal = syntax.string(worded(assumption, parameters))
        tests.append(f"if (!{syntax.expression(assumption.condition)}) return {refusal};")
    yield _function("const char *", f"{stem}_refusal", [*tests, "return NULL;"])

    defined = {each.name: f"call->defined[{i}]" for i, each in enumerate(variant.definitions)}

    def in_c(text: Expression) -> str:
        return syntax.expression(text, lambda name: defined.get(name) or syntax.value_named(name))

    assignments = (f"{defined[each.name]} = {in_c(each.value)};" for each in variant.definitions)
    yield _function("void ", f"{stem}_define", assignments)
    yield _integer_function(f"{stem}_workspace", in_c(variant.workspace_bytes))

    steps = []
    for number, launch in enumerate(variant.launches):
        yield _integer_function(f"{stem}_repeats{number}", in_c(launch.repeats))
        yield _integer_function(f"{stem}_ctas{number}", in_c(launch.blocks))
        statements = _binding(launch, parameters, in_c)
        yield _function("void ", f"{stem}_bind{number}", statements, ", gemmc_slot *slots")
        steps.append(
            f"{{&{stem}_code{launch.module}, {syntax.string(launch.entry)}, "
            f"{launch.threads}, {launch.cluster}, "
            f"{launch.shared_bytes}, {int(launch.early)}, {int(launch.matched)}, "
            f"{len(launch.parameters)}, "
            f"{stem}_repeats{number}, {stem}_ctas{number}, {stem}_bind{number}}},"
        )
    yield _braced(f"static const gemmc_step {stem}_steps[] =", steps) + ";"


def _binding(launch: Launch, parameters: Sequence[Parameter], in_c: InC) -> Iterator[str]:
    numbers = {f"arg{i}": each.dtype for i, each in enumerate(parameters) if each.shape is None}
    for number, parameter in enumerate(launch.parameters):
        if isinstance(parameter, Scalar):
            yield f"slots[{number}].{_scalar(parameter, numbers.get(parameter.value), in_c)};"
        else:
            yield from _tensor_map(parameter, number, in_c)


def _scalar(scalar: Scalar, handed_on: str | None, in_c: InC) -> str:
    """An assignment to a member of `gemmc_slot`. `handed_on` is the type of a bare argument."""
    value = in_c(scalar.value)
    if scalar.dtype == "pointer":
        return f"integer = gemmc_within(call, {value}, 0, INT64_MAX)"
    dtype = DTYPES[scalar.dtype]
    if dtype.kind == "bool":
        return f"integer = {value} != 0"
    if dtype.kind != "float":
        name = f"{'INT' if dtype.kind == 'signed' else 'UINT'}{dtype.bits}"
        low = f"{name}_MIN" if dtype.kind == "signed" else "0"
        return f"integer = gemmc_within(call, {value}, {low}, {name}_MAX)"
    is_bits = handed_on and DTYPES[handed_on].kind == "float" and handed_on not in REALS
    if dtype.name in REALS and not is_bits:
        number = value.removesuffix("number") + "real" if handed_on in REALS else value
        return f"{dtype.name} = ({REALS[dtype.name]}){number}"
    if handed_on != dtype.name:
        raise Error(f"a C header cannot convert {scalar.value} to {dtype.name}")
    return f"integer = {value}"


def _tensor_map(tensor_map: TensorMap, number: int, in_c: InC) -> Iterator[str]:
    texts = [tensor_map.address, *tensor_map.sizes, *tensor_map.strides, *tensor_map.box_sides]
    fields = list(map(in_c, texts))
    if tensor_map.rows:
        # More rows would overrun the kernel's stage.
        at = len(fields) - len(tensor_map.box) + 1
        fields[at] = f"gemmc_within(call, {fields[at]}, 0, {tensor_map.box[1]})"
    element = "TFLOAT32" if tensor_map.tf32 else f"UINT{8 * tensor_map.element_bytes}"
    swizzle = f"{tensor_map.swizzle}B" if tensor_map.swizzle else "NONE"
    yield f"const int64_t fields{number}[] = {{{', '.join(fields)}}};"
    yield (
        f"gemmc_encode(call, &slots[{number}].map, CU_TENSOR_MAP_DATA_TYPE_{element}, "
        f"{tensor_map.element_bytes}, {len(tensor_map.box)}, fields{number}, "
        f"CU_TENSOR_MAP_SWIZZLE_{swizzle});"
    )


def _integer_function(name: str, value: str) -> str:
    return _function("int64_t ", name, [f"return {value};"])


def _function(result: str, name: str, statements: Iterable[str], more: str = "") -> str:
    return _braced(f"static inline {result}{name}(gemmc_call *call{more})", statements)


def _braced(head: str, lines: Iterable[str]) -> str:
    return "".join([f"{head} {{\n", *(f"  {line}\n" for line in lines), "}"])
