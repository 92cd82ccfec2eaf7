"""Kernels for C = A @ B.T, for Triton to compile. They take the same arguments, and `T`, which
has the fields of a `triton_cases.Case`. Each computes one tile of C, in a row of tiles."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma


@triton.jit
def pointers(a, b, c, a_scales, b_scales, n, k, T: tl.constexpr):
    rows, columns = tl.arange(0, T.m), tl.program_id(0) * T.n + tl.arange(0, T.n)
    total = tl.zeros((T.m, T.n), c.dtype.element_ty)
    for step in range(k // T.k):
        depth = step * T.k + tl.arange(0, T.k)
        x = tl.load(a + rows[:, None] * k + depth[None, :])
        if T.mn_major == "b":
            y = tl.load(b + depth[:, None] * n + columns[None, :])
        else:
            y = tl.load(b + columns[None, :] * k + depth[:, None])
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    tl.store(c + rows[:, None] * n + columns[None, :], total)


@triton.jit
def _tile(tensor, first, step, mn_major: tl.constexpr):
    if mn_major:
        return tensor.load([step * tensor.block_shape[0], first]).T
    else:
        return tensor.load([first, step * tensor.block_shape[1]])


@triton.jit
def _scales(tensor, tile, step):
    rows: tl.constexpr = tensor.block_shape[1]
    depth: tl.constexpr = tensor.block_shape[2]
    blocks = tensor.load([0, tile * rows, step * depth, 0, 0]).reshape(rows, depth, 32, 4, 4)
    return blocks.trans(0, 3, 2, 1, 4).reshape(rows * 128, depth * 4)


@triton.jit
def tensor_maps(a, b, c, a_scales, b_scales, n, k, T: tl.constexpr):
    tile = tl.program_id(0)
    total = tl.zeros((T.m, T.n), c.dtype)
    for step in tl.range(k // T.k, warp_specialize=T.specialize):
        x = _tile(a, 0, step, T.mn_major == "a")
        y = _tile(b, tile * T.n, step, T.mn_major == "b").T
        if T.scale is None:
            total = tl.dot(x, y, total, out_dtype=total.dtype)
        else:
            p, q = _scales(a_scales, 0, step), _scales(b_scales, tile, step)
            total = tl.dot_scaled(x, p, T.a, y, q, T.b, total)
    c.store([0, tile * T.n], total)


@gluon.jit
def _grid(pointer, rows: gl.constexpr, columns: gl.constexpr, stride, layout: gl.constexpr):
    down = gl.arange(0, rows, gl.SliceLayout(1, layout))
    across = gl.arange(0, columns, gl.SliceLayout(0, layout))
    return pointer + down[:, None] * stride + across[None, :]


@gluon.jit
def _begin_load(tensor, first, step, barrier, mn_major: gl.constexpr):
    tile = gl.allocate_shared_memory(tensor.dtype, tensor.block_shape, tensor.layout)
    if mn_major:
        tma.async_load(tensor, [step * tile.shape[0], first], barrier, tile)
        return tile.permute((1, 0))
    else:
        tma.async_load(tensor, [first, step * tile.shape[1]], barrier, tile)
        return tile


@gluon.jit
def _in_tensor_memory(tile):
    layout: gl.constexpr = blackwell.TensorMemoryLayout(tile.shape, 1)
    copy = blackwell.allocate_tensor_memory(tile.dtype, tile.shape, layout)
    blackwell.tcgen05_copy(tile, copy)
    return copy


@gluon.constexpr_function
def _scale_blocks(rows, groups, cga):
    """The layout in shared memory that tcgen05.cp takes."""
    bases = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]
    bases += [[0, step] for step in (4, 8) if step < groups]
    own_rows = rows // 2 if cga == [[1, 0]] else rows
    bases += [[128, 0]] * (own_rows > 128)
    return gl.SharedLinearLayout(bases, [[own_rows * split, 0] for split, _ in cga])


@gluon.jit
def _meet_peer():
    if gl.num_ctas() == 2:
        blackwell.cluster.barrier()


@gluon.jit
def _load_scales(pointer, rows: gl.constexpr, step, k, cga: gl.constexpr, T: gl.constexpr):
    block: gl.constexpr = 32 if T.scale == "ue8m0" else 16
    shape: gl.constexpr = [rows, T.k // block]
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(cga)
    scales = blackwell.allocate_tensor_memory(pointer.dtype.element_ty, shape, layout)
    pointer += step * shape[1]
    values = gl.load(_grid(pointer, rows, shape[1], k // block, scales.get_reg_layout()))
    if rows < 128:
        scales.store(values)
        _meet_peer()
        return scales, []
    else:
        blocks: gl.constexpr = _scale_blocks(rows, shape[1], cga)
        staged = gl.allocate_shared_memory(values.dtype, shape, blocks, values)
        blackwell.fence_async_shared()
        _meet_peer()
        blackwell.tcgen05_copy(staged, scales)
        return scales, [staged]


@gluon.jit
def explicit(a, b, c, a_scales, b_scales, n, k, T: gl.constexpr):
    """In Gluon, which lets the case choose the layouts, and reaches pairs of CTAs."""
    pair: gl.constexpr = gl.num_ctas() == 2
    halves: gl.constexpr = [[1, 0]] if pair else []
    copies: gl.constexpr = [[0, 0]] if pair else []
    layout: gl.constexpr = blackwell.TensorMemoryLayout((T.m // T.ctas, T.n), 1, halves, pair)
    total = blackwell.allocate_tensor_memory(c.dtype.element_ty, [T.m, T.n], layout)
    loaded, multiplied = mbarrier.allocate_mbarrier(two_ctas=pair), mbarrier.allocate_mbarrier()
    mbarrier.init(loaded, 1)
    mbarrier.init(multiplied, 1)
    first = gl.program_id(0) * T.n
    for step in range(k // T.k):
        mbarrier.expect(loaded, a.nbytes_per_cta + b.nbytes_per_cta)
        x = _begin_load(a, 0, step, loaded, T.mn_major == "a")
        y = _begin_load(b, first, step, loaded, T.mn_major == "b").permute((1, 0))
        mbarrier.wait(loaded, step & 1, deps=[x, y])
        if T.scale is None:
            left = _in_tensor_memory(x) if T.copies_a else x
            blackwell.tcgen05_mma(left, y, total, use_acc=step > 0, mbarriers=[multiplied])
            in_use = [x, y]
        else:
            p, p_staged = _load_scales(a_scales, T.m, step, k, halves, T)
            of_tile = b_scales + first * k // (32 if T.scale == "ue8m0" else 16)
            q, q_staged = _load_scales(of_tile, T.n, step, k, copies, T)
            blackwell.tcgen05_mma_scaled(
                x, y, total, p, q, T.a, T.b, use_acc=step > 0, mbarriers=[multiplied]
            )
            in_use = [x, y] + p_staged + q_staged  # noqa: RUF005 (Triton has no unpacking.)
        mbarrier.wait(multiplied, step & 1, deps=in_use)
    registers: gl.constexpr = total.get_reg_layout(instr_variant=T.load)
    gl.store(_grid(c + first, T.m, T.n, n, registers), total.load(registers))
