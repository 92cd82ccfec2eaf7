"""The single instructions that the `nvvm` dialect lacks, in all or some of their forms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import count, islice

from mlir import ir
from mlir.dialects import arith, llvm

from gemmc.dialect.ir.definition import Value
from gemmc.dialect.ir.index_builder import i32, integer_type
from gemmc.lowering.core.fragments import from_struct, pack, struct_type, unpack

_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "f32": "f", "f64": "d"}


def _emit(
    text: str,
    outputs: Sequence[ir.Type],
    inputs: Sequence[Value],
    tied: Sequence[Value] = (),
    orders_memory: bool = False,
) -> list[Value]:
    """`$0` onward are the outputs, which start as `tied`, and then the inputs."""
    constraints = [f"={_CONSTRAINTS[str(type_)]}" for type_ in outputs]
    constraints += [_CONSTRAINTS.get(str(value.type), "l") for value in inputs]
    constraints += map(str, range(len(tied)))
    constraints += ["~{memory}"] * orders_memory
    type_ = struct_type(outputs[0], len(outputs)) if len(outputs) > 1 else next(iter(outputs), None)
    result = llvm.inline_asm(
        type_, [*inputs, *tied], text, ",".join(constraints), has_side_effects=True
    )
    return from_struct(result, outputs[0], len(outputs)) if len(outputs) > 1 else [result]


def _braces(numbers: Iterator[int], length: int) -> str:
    return "{" + ", ".join(f"${number}" for number in islice(numbers, length)) + "}"


def pin(register: Value) -> Value:
    """Keeps LLVM from moving a register's definition or use across this point."""
    return _emit("", [register.type], [], [register])[0]


def barrier(name: Value, threads: int) -> None:
    _emit(f"bar.sync $0, {threads};", [], [name], orders_memory=True)


def arrive_at_barrier(name: Value, threads: int) -> None:
    _emit(f"bar.arrive $0, {threads};", [], [name], orders_memory=True)


def barrier_any(name: Value, threads: int, condition: Value) -> Value:
    text = f"bar.red.or.pred $0, $1, {threads}, $2;"
    return _emit(text, [condition.type], [name, condition], orders_memory=True)[0]


def count_arrival(counter: Value, last: Value) -> Value:
    """Gives the count before, and wraps to 0 after `last`. It releases and acquires, GPU-wide."""
    text = "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;"
    return _emit(text, [i32()], [counter, last], orders_memory=True)[0]


def take_number(counter: Value, last: Value) -> Value:
    """As `count_arrival`, but it orders no other access, and so waits for none."""
    return _emit("atom.relaxed.gpu.global.inc.u32 $0, [$1], $2;", [i32()], [counter, last])[0]


def approximate_tanh(x: Value) -> Value:
    result: Value = llvm.inline_asm(x.type, [x], "tanh.approx.f32 $0, $1;", "=f,f")
    return result


def saturated_bytes(low: Value, high: Value) -> Value:
    """Two i32 as i8 in the low bytes of a word. ptxas merges casts from f32 into this."""
    text = "cvt.pack.sat.s8.s32.b32 $0, $1, $2, 0;"
    result: Value = llvm.inline_asm(i32(), [high, low], text, "=r,r,r")
    return result


def with_upper_word(lower: Value, upper: int) -> Value:
    """An i64. LLVM would make 64-bit sums of an `or`, whose upper word ptxas 13.0 may lose."""
    text = f"mov.b64 $0, {{$1, {upper:#x}}};"
    result: Value = llvm.inline_asm(integer_type(64), [lower], text, "=l,r")
    return result


def masked_or(bits: Value, mask: int, ones: int) -> Value:
    """`bits & mask | ones`. Given the two operations, ptxas spends an instruction on each."""
    result: Value = llvm.inline_asm(
        i32(), [bits], f"lop3.b32 $0, $1, {mask}, {ones}, 0xEA;", "=r,r"
    )
    return result


def mma_sync(
    form: str,
    lhs: Sequence[Value],
    rhs: Sequence[Value],
    sums: Sequence[Value],
    scales: Sequence[Value] = (),
    metadata: tuple[Value, int] | None = None,
) -> list[Value]:
    """The dialect's ops take no fp8 and no scales. `metadata` comes with its selector.

    Each word of `scales` counts from its lowest byte, in the first lanes of each quad.
    """
    numbers = count()
    total = _braces(numbers, len(sums))
    inputs = [*lhs, *rhs, *scales]
    operands = [total, _braces(numbers, len(lhs)), _braces(numbers, len(rhs)), total]
    operands += (f"${next(numbers)}, {{0, 0}}" for _ in scales)
    if metadata:
        inputs.append(metadata[0])
        operands += f"${next(numbers)}", str(metadata[1])
    name = "mma.sp::ordered_metadata" if metadata else "mma"
    text = f"{name}.sync.aligned.{form} {', '.join(operands)};"
    return _emit(text, [sums[0].type] * len(sums), inputs, sums)


def wgmma(
    form: str,
    lhs: Value | Sequence[Value],
    rhs: Value,
    sums: Sequence[Value],
    flags: Sequence[int],
    metadata: tuple[Value, int] | None = None,
) -> list[Value]:
    """The dialect's op takes no left operand in registers, no 1-bit operands and no metadata."""
    numbers = count()
    total = _braces(numbers, len(sums))
    inputs = [lhs, rhs] if isinstance(lhs, ir.Value) else [*lhs, rhs]
    left = f"${next(numbers)}" if isinstance(lhs, ir.Value) else _braces(numbers, len(lhs))
    operands = [total, left, f"${next(numbers)}"]
    if metadata:
        inputs.append(metadata[0])
        operands += f"${next(numbers)}", str(metadata[1])
    name = "wgmma.mma_async.sp" if metadata else "wgmma.mma_async"
    text = f"{name}.sync.aligned.{form} {', '.join((*operands, *map(str, flags)))};"
    return _emit(text, [sums[0].type] * len(sums), inputs, sums)


def tcgen05_mma(
    form: str, sums: Value, descriptors: Sequence[Value], scales: Sequence[Value], adds: Value
) -> None:
    """The descriptors are A's, B's and the instruction's. LLVM refuses some kinds for sm_103a."""
    inputs, last = [sums, *descriptors, *scales, adds], 4 + len(scales)
    addresses = "".join(f"[${number}], " for number in range(4, last))
    _emit(f"tcgen05.mma.{form} [$0], $1, $2, $3, {addresses}${last};", [], inputs)


def access_type(width: int) -> ir.Type:
    """The type that holds `width` bytes of a copy."""
    if width > 4:
        return ir.VectorType.get([width // 4], i32())
    return integer_type(8 * width)


def _access_form(width: int) -> tuple[str, ir.Type, int]:
    """An access's PTX type, and the type and number of its registers."""
    if width > 4:
        return f"v{width // 4}.b32", i32(), width // 4
    return f"b{8 * width}", access_type(max(width, 2)), 1


def load_global(address: Value, condition: Value | None, width: int, cache: str = "") -> Value:
    """Gives zeros unless `condition` holds. Branches would keep a batch of loads from overlapping.

    A `cache` of ".cg" reads past L1, which may hold an older copy.
    """
    form, type_, length = _access_form(width)
    text = f"ld.global{cache}.{form} {_braces(count(), length)}, [${length}];"
    if condition is None:
        words = _emit(text, [type_] * length, [address])
    else:
        zeros = [llvm.mlir_zero(type_)] * length
        words = _emit(f"@${length + 1} {text}", [type_] * length, [address, condition], zeros)
    return llvm.trunc(access_type(1), words[0], 0) if width == 1 else pack(words)


def copy_or_zero(shared: Value, address: Value, exists: Value, width: int, cache: str) -> None:
    """A `cp.async` of all or nothing. With a size, ptxas spends five more instructions on it."""
    is_absent = arith.xori(exists, arith.constant(exists.type, 1))
    text = f"cp.async.{cache}.shared.global [$0], [$1], {width}, $2;"
    _emit(text, [], [llvm.ptrtoint(i32(), shared), address, is_absent], orders_memory=True)


def store_global_if(address: Value, value: Value, condition: Value, width: int) -> None:
    form, type_, length = _access_form(width)
    words = (
        unpack(value, length) if length > 1 else [llvm.zext(type_, value) if width == 1 else value]
    )
    _emit(
        f"@$1 st.global.{form} [$0], {_braces(count(2), length)};", [], [address, condition, *words]
    )
