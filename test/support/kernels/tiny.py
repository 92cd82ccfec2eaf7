"""Small kernels in PTX written for the runtime's tests, so that they need no compiler."""

import subprocess
from dataclasses import replace
from itertools import pairwise

from gemmc.runtime.format.description import (
    Assumption,
    Definition,
    Launch,
    Parameter,
    Program,
    Scalar,
    Signature,
    TensorMap,
    Variant,
)
from gemmc.runtime.format.linking import Intermediate, KernelCall, Linkage

ROW_MAJOR = ((0,), (1,))
COLUMN_MAJOR = ((1,), (0,))

# out = alpha * x + y. Blocks stride over the rows, and threads over the columns.
AXPY_PTX = """
.version 8.0
.target sm_80
.address_size 64

.visible .entry axpy(
    .param .f32 alpha,
    .param .u64 x, .param .u64 x_pitch,
    .param .u64 y, .param .u64 y_pitch,
    .param .u64 out, .param .u64 out_pitch,
    .param .u32 rows, .param .u32 columns
)
{
    .reg .pred %p<2>;
    .reg .b32 %r<8>;
    .reg .f32 %f<4>;
    .reg .b64 %rd<12>;

    ld.param.f32 %f0, [alpha];
    ld.param.u64 %rd0, [x];
    ld.param.u64 %rd1, [x_pitch];
    ld.param.u64 %rd2, [y];
    ld.param.u64 %rd3, [y_pitch];
    ld.param.u64 %rd4, [out];
    ld.param.u64 %rd5, [out_pitch];
    ld.param.u32 %r0, [rows];
    ld.param.u32 %r1, [columns];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r4, %nctaid.x;
    mov.u32 %r5, %ntid.x;
$row:
    setp.ge.u32 %p0, %r2, %r0;
    @%p0 bra $done;
    cvt.u64.u32 %rd6, %r2;
    mov.u32 %r3, %tid.x;
$column:
    setp.ge.u32 %p1, %r3, %r1;
    @%p1 bra $next_row;
    mul.wide.u32 %rd7, %r3, 4;
    mad.lo.s64 %rd8, %rd6, %rd1, %rd7;
    add.s64 %rd8, %rd8, %rd0;
    ld.global.f32 %f1, [%rd8];
    mad.lo.s64 %rd9, %rd6, %rd3, %rd7;
    add.s64 %rd9, %rd9, %rd2;
    ld.global.f32 %f2, [%rd9];
    fma.rn.f32 %f3, %f0, %f1, %f2;
    mad.lo.s64 %rd10, %rd6, %rd5, %rd7;
    add.s64 %rd10, %rd10, %rd4;
    st.global.f32 [%rd10], %f3;
    add.u32 %r3, %r3, %r5;
    bra $column;
$next_row:
    add.u32 %r2, %r2, %r4;
    bra $row;
$done:
    ret;
}
"""

# Each block moves 8 rows of 32 words through shared memory by TMA, and only prefetches `spare`.
TMA_COPY_PTX = """
.version 8.0
.target sm_90a
.address_size 64

.extern .shared .align 1024 .b8 shared[];

.visible .entry tma_copy(
    .param .align 64 .b8 source[128],
    .param .align 64 .b8 spare[128],
    .param .align 64 .b8 destination[128]
)
.reqnctapercluster 2, 1, 1
{
    .reg .pred %p<2>;
    .reg .b32 %r<6>;
    .reg .b64 %rd<4>;

    mov.u32 %r0, %tid.x;
    setp.ne.u32 %p0, %r0, 0;
    @%p0 bra $done;
    mov.b64 %rd0, source;
    cvta.param.u64 %rd0, %rd0;
    mov.b64 %rd1, destination;
    cvta.param.u64 %rd1, %rd1;
    mov.b64 %rd2, spare;
    cvta.param.u64 %rd2, %rd2;
    prefetch.tensormap [%rd2];
    mov.u32 %r1, shared;
    add.u32 %r2, %r1, 1024;
    mov.u32 %r3, %ctaid.x;
    shl.b32 %r3, %r3, 3;
    mov.u32 %r4, 0;
    mbarrier.init.shared.b64 [%r2], 1;
    fence.proxy.async;
    mbarrier.arrive.expect_tx.shared.b64 _, [%r2], 1024;
    cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [%r1], [%rd0, {%r4, %r3}], [%r2];
$wait:
    mbarrier.try_wait.parity.shared.b64 %p1, [%r2], 0;
    @!%p1 bra $wait;
    cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1, {%r4, %r3}], [%r1];
    cp.async.bulk.commit_group;
    cp.async.bulk.wait_group 0;
$done:
    ret;
}
"""

# Each block takes a ticket. The last writes how many there were, and clears the counter.
LAST_ARRIVAL_PTX = """
.version 8.0
.target sm_80
.address_size 64

.visible .entry last_arrival(.param .u64 counters, .param .u64 out, .param .u32 left)
{
    .reg .pred %p<1>;
    .reg .b32 %r<3>;
    .reg .b64 %rd<2>;

    ld.param.u64 %rd0, [counters];
    ld.param.u64 %rd1, [out];
    ld.param.u32 %r2, [left];
    atom.global.add.u32 %r0, [%rd0+4092], 1;
    add.u32 %r0, %r0, 1;
    mov.u32 %r1, %nctaid.x;
    setp.eq.u32 %p0, %r0, %r1;
    @%p0 st.global.u32 [%rd1], %r0;
    @%p0 st.global.u32 [%rd0+4092], %r2;
    ret;
}
"""

# axpy for a table of problems. An item is a row, and each block takes one.
AXPY_TABLE_PTX = """
.version 8.0
.target sm_80
.address_size 64

.visible .entry axpy_table(.param .u64 table)
{
    .reg .pred %p<2>;
    .reg .b32 %r<5>;
    .reg .f32 %f<4>;
    .reg .b64 %rd<12>;

    ld.param.u64 %rd11, [table];
    mov.u32 %r2, %ctaid.x;
    mov.u32 %r4, 0;
$search:
    ld.global.u32 %r0, [%rd11];
    setp.lt.u32 %p0, %r2, %r0;
    @%p0 bra $found;
    mov.u32 %r4, %r0;
    add.s64 %rd11, %rd11, 128;
    bra $search;
$found:
    ld.global.f32 %f0, [%rd11+8];
    ld.global.u64 %rd0, [%rd11+16];
    ld.global.u64 %rd1, [%rd11+24];
    ld.global.u64 %rd2, [%rd11+32];
    ld.global.u64 %rd3, [%rd11+40];
    ld.global.u64 %rd4, [%rd11+48];
    ld.global.u64 %rd5, [%rd11+56];
    ld.global.u32 %r1, [%rd11+72];
    sub.u32 %r2, %r2, %r4;
    cvt.u64.u32 %rd6, %r2;
    mov.u32 %r3, %tid.x;
    setp.ge.u32 %p1, %r3, %r1;
    @%p1 bra $done;
    mul.wide.u32 %rd7, %r3, 4;
    mad.lo.s64 %rd8, %rd6, %rd1, %rd7;
    add.s64 %rd8, %rd8, %rd0;
    ld.global.f32 %f1, [%rd8];
    mad.lo.s64 %rd9, %rd6, %rd3, %rd7;
    add.s64 %rd9, %rd9, %rd2;
    ld.global.f32 %f2, [%rd9];
    fma.rn.f32 %f3, %f0, %f1, %f2;
    mad.lo.s64 %rd10, %rd6, %rd5, %rd7;
    add.s64 %rd10, %rd10, %rd4;
    st.global.f32 [%rd10], %f3;
$done:
    ret;
}
"""


def matrix(index):
    """The address and the pitch in bytes of an f32 parameter."""
    return f"arg{index}_address", f"4 * arg{index}_stride0"


def axpy_launch(alpha="arg0", x=None, out=None):
    pointers = [
        scalar
        for address, pitch in (x or matrix(1), matrix(2), out or matrix(3))
        for scalar in (Scalar("pointer", address), Scalar("i64", pitch))
    ]
    sizes = [Scalar("i32", "arg3_size0"), Scalar("i32", "arg3_size1")]
    blocks = "min(arg3_size0, arg3_size0 * arg3_size1, resident_clusters)"
    return Launch("axpy", blocks, 32, 1, 0, (Scalar("f32", alpha), *pointers, *sizes))


def axpy_variant(**changes):
    config = {"tile": (1, 32), "schedule": "persistent"}
    return replace(Variant("sm_80", config, (), (axpy_launch(),), "0", AXPY_PTX, None), **changes)


def axpy(*variants, axes=ROW_MAJOR, shape=("M", "N")):
    """axpy(alpha, x, y) = alpha * x + y, which may overwrite y."""
    x, y, result = (Parameter(name, "f32", shape, axes) for name in ("x", "y", "result"))
    signature = Signature((Parameter("alpha", "f32", None), x, y), (result,), in_place=((2, 0),))
    return Program("axpy", "// no MLIR", signature, variants or (axpy_variant(),))


def axpy_twice():
    """alpha * (alpha * x + y) + y, in two launches that meet in the workspace."""
    workspace = ("workspace", "4 * arg3_size1")
    launches = (axpy_launch(out=workspace), axpy_launch(x=workspace))
    return axpy(axpy_variant(launches=launches, workspace_bytes="4 * arg3_size0 * arg3_size1"))


def linked_axpys():
    """Four kernels of two modules. Each takes the result of the one before as its x."""
    own, renamed = axpy(), AXPY_PTX.replace("axpy", "again")
    other = axpy(axpy_variant(ptx=renamed, launches=(replace(axpy_launch(), entry="again"),)))
    calls = [KernelCall(own.signature, (0, x, 2, y)) for x, y in pairwise((1, 4, 5, 6, 3))]
    linkage = Linkage(own.signature, calls, [Intermediate((0, 1), is_padded=True)] * 3)
    return linkage.link("axpys", "", [own, other, own, other])


def linked_result(alpha, x, y):
    for _ in range(4):
        x = alpha * x + y
    return x


def axpy_by_rows(rows_at_once=1):
    """axpy in a launch that is repeated for each band of so many rows. They must divide M."""
    start = "repeat * band * 4 * arg{}_stride0"
    x, y, out = ((f"arg{i}_address + {start.format(i)}", f"4 * arg{i}_stride0") for i in (1, 2, 3))
    pointers = (
        Scalar(*each) for pair in (x, y, out) for each in zip(("pointer", "i64"), pair, strict=True)
    )
    parameters = (
        Scalar("f32", "arg0"),
        *pointers,
        Scalar("i32", "band"),
        Scalar("i32", "arg3_size1"),
    )
    definitions = Definition("band", str(rows_at_once)), Definition("bands", "arg3_size0 // band")
    launch = Launch("axpy", "band", 32, 1, 0, parameters, repeats="bands")
    return axpy(axpy_variant(launches=(launch,), definitions=definitions))


def axpy_table(**changes):
    """axpy over a list of problems, each of up to 32 columns."""
    table, parameters = axpy_launch().parameters, (Scalar("pointer", "table"),)
    launch = Launch("axpy_table", "total_items", 32, 1, 0, parameters, False, table, "arg3_size0")
    guard = (Assumption("arg1_size1 <= 32", "{arg1} has at most 32 columns"),)
    variant = axpy_variant(guard=guard, launches=(launch,), ptx=AXPY_TABLE_PTX)
    return axpy(replace(variant, **changes))


def last_arrival(left=0):
    """last_arrival(x) = [the rows of x], counted by the blocks. It leaves `left` in its counter."""
    pointers = Scalar("pointer", "counters"), Scalar("pointer", "arg1_address")
    launch = Launch("last_arrival", "arg0_size0", 1, 1, 0, (*pointers, Scalar("i32", str(left))))
    x, result = (
        Parameter("x", "f32", ("M", "N"), ROW_MAJOR),
        Parameter("result", "i32", ("1",), ((0,),)),
    )
    variant = Variant("sm_80", {}, (), (launch,), "0", LAST_ARRIVAL_PTX, None)
    return Program("last_arrival", "", Signature((x,), (result,)), (variant,))


def tma_copy():
    """tma_copy(x, spare) = x, for up to 32 columns."""

    def tensor_map(i):
        address, pitch = matrix(i)
        return TensorMap(4, address, (f"arg{i}_size1", f"arg{i}_size0"), (pitch,), (32, 8), 128)

    x, result = (Parameter(name, "f32", ("M", "N"), ROW_MAJOR) for name in ("x", "result"))
    signature = Signature((x, Parameter("spare", "f32", ("M", "K"), ROW_MAJOR)), (result,))
    maps = tuple(tensor_map(i) for i in range(3))
    launch = Launch("tma_copy", "2 * ceildiv(arg0_size0, 16)", 32, 2, 64 * 1024, maps)
    guard = (Assumption("arg0_size1 <= 32", "{arg0} has at most 32 columns"),)
    variant = Variant("sm_90a", {}, guard, (launch,), "0", TMA_COPY_PTX, None)
    return Program("tma_copy", "", signature, (variant,))


def assemble(ptx, target, folder):
    from cuda.pathfinder import find_nvidia_binary_utility

    (folder / "k.ptx").write_text(ptx)
    command = [find_nvidia_binary_utility("ptxas"), f"-arch={target}", "k.ptx", "-o", "k.cubin"]
    subprocess.run(command, cwd=folder, check=True)
    return (folder / "k.cubin").read_bytes()


def trimmed_tma_copy(rows):
    program = tma_copy()
    (variant,) = program.variants
    (launch,) = variant.launches
    maps = tuple(replace(each, rows=rows) for each in launch.parameters)
    variant = replace(variant, launches=(replace(launch, parameters=maps),))
    return replace(program, variants=(variant,))
