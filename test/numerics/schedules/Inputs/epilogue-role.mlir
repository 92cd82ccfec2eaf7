// relu(a @ b) by three roles and two pipelines, as on a GPU whose MMAs leave their sums in memory.
// "mma" puts each accumulator into one of two stages, and goes on to its next work tile.

!matrix = memref<?x?xf16, strided<[?, 1]>>
!result = memref<?x?xf32, strided<[?, 1]>>
#smem = #gemm.smem<{contiguous = 1, swizzle = 128}>
!operands = memref<3x64x64xf16, #smem>
!sums = memref<2x64x64xf32, #smem>
!tile = tensor<64x64xf16, #smem>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
// The epilogue has fewer warps than the mainloop, and a layout of its own.
!part = tensor<64x64xf32, #gemm.regs<{register = "4c1 8r4 2c32", lane = "8c4 4r1", warp = "2r32"}>>
#config = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#axes = [array<i64: 0>, array<i64: 1>]
#signature = {Signature = {
    arguments = [{Parameter = {name = "a", dtype = "f16", shape = ["m", "k"], axes = #axes, encoding = ""}},
                 {Parameter = {name = "b", dtype = "f16", shape = ["k", "n"], axes = #axes, encoding = ""}}],
    results = [{Parameter = {name = "y", dtype = "f32", shape = ["m", "n"], axes = #axes, encoding = ""}}],
    in_place = []}}

func.func @epilogue_role(%a: !matrix, %b: !matrix, %y: !result)
    attributes {gemm.config = #config, gemm.signature = #signature, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %c63 = arith.constant 63 : i32
  %c64 = arith.constant 64 : i32
  %zero = arith.constant 0.0 : f32
  %m = "gemm.extent"(%a) {dim = 0} : (!matrix) -> i32
  %k = "gemm.extent"(%a) {dim = 1} : (!matrix) -> i32
  %m_up = arith.addi %m, %c63 : i32
  %k_up = arith.addi %k, %c63 : i32
  // The result is one tile wide.
  %tiles = arith.divui %m_up, %c64 : i32
  %k_tiles = arith.divui %k_up, %c64 : i32
  %index, %count, %rank = "gemm.grid"(%tiles) {cluster = 1, persistent = true} : (i32) -> (i32, i32, i32)
  %as = "gemm.shared"() {offset = 0} : () -> !operands
  %bs = "gemm.shared"() {offset = 24576} : () -> !operands
  %sums = "gemm.shared"() {offset = 49152} : () -> !sums
  %loaded = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 81920,
      producers = ["load"], consumers = ["mma"]} : () -> !gemm.pipeline
  %summed = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 81968,
      producers = ["mma"], consumers = ["epilogue"]} : () -> !gemm.pipeline

  "gemm.specialize"() ({
    "gemm.role"() ({
    ^bb0(%copy: i32):
      %end = scf.for %tile = %index to %tiles step %count iter_args(%first = %c0) -> i32 : i32 {
        %row = arith.muli %tile, %c64 : i32
        scf.for %i = %c0 to %k_tiles step %c1 : i32 {
          %p = arith.addi %first, %i : i32
          %depth = arith.muli %i, %c64 : i32
          "gemm.acquire"(%loaded, %p) : (!gemm.pipeline, i32) -> ()
          "gemm.async_copy"(%loaded, %p, %as, %a, %row, %depth) {dims = array<i64: 0, 1>, via = "tma", width = 16}
              : (!gemm.pipeline, i32, !operands, !matrix, i32, i32) -> ()
          "gemm.async_copy"(%loaded, %p, %bs, %b, %depth, %c0) {dims = array<i64: 0, 1>, via = "tma", width = 16}
              : (!gemm.pipeline, i32, !operands, !matrix, i32, i32) -> ()
          "gemm.commit"(%loaded, %p) : (!gemm.pipeline, i32) -> ()
        }
        %next = arith.addi %first, %k_tiles : i32
        scf.yield %next : i32
      }
      gpu.yield
    }) {label = "load", warps = 1, registers = 40} : () -> ()

    "gemm.role"() ({
    ^bb0(%copy: i32):
      %end:2 = scf.for %tile = %index to %tiles step %count iter_args(%first = %c0, %q = %c0) -> (i32, i32) : i32 {
        %zeros = "gemm.splat"(%zero) : (f32) -> !sum
        %sum = scf.for %i = %c0 to %k_tiles step %c1 iter_args(%partial = %zeros) -> !sum : i32 {
          %p = arith.addi %first, %i : i32
          "gemm.wait"(%loaded, %p) : (!gemm.pipeline, i32) -> ()
          %lhs = "gemm.local_load"(%as, %p) {offset = array<i64: 0, 0>} : (!operands, i32) -> !tile
          %rhs = "gemm.local_load"(%bs, %p) {offset = array<i64: 0, 0>} : (!operands, i32) -> !tile
          %more = "gemm.mma"(%lhs, %rhs, %partial) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
          "gemm.release"(%loaded, %p) : (!gemm.pipeline, i32) -> ()
          scf.yield %more : !sum
        } {gemm.mainloop}
        "gemm.acquire"(%summed, %q) : (!gemm.pipeline, i32) -> ()
        "gemm.local_store"(%summed, %q, %sums, %sum) {offset = array<i64: 0, 0>}
            : (!gemm.pipeline, i32, !sums, !sum) -> ()
        "gemm.commit"(%summed, %q) : (!gemm.pipeline, i32) -> ()
        %next = arith.addi %first, %k_tiles : i32
        %next_q = arith.addi %q, %c1 : i32
        scf.yield %next, %next_q : i32, i32
      }
      gpu.yield
    }) {label = "mma", warps = 4, registers = 232} : () -> ()

    "gemm.role"() ({
    ^bb0(%copy: i32):
      %end = scf.for %tile = %index to %tiles step %count iter_args(%q = %c0) -> i32 : i32 {
        "gemm.wait"(%summed, %q) : (!gemm.pipeline, i32) -> ()
        %sum = "gemm.local_load"(%sums, %q) {offset = array<i64: 0, 0>} : (!sums, i32) -> !part
        "gemm.release"(%summed, %q) : (!gemm.pipeline, i32) -> ()
        %zeros = "gemm.splat"(%zero) : (f32) -> !part
        %relu = arith.maximumf %sum, %zeros : !part
        %row = arith.muli %tile, %c64 : i32
        "gemm.store"(%relu, %y, %row, %c0) {dims = array<i64: 0, 1>, direct = true, via = "plain", width = 4}
            : (!part, !result, i32, i32) -> ()
        %next_q = arith.addi %q, %c1 : i32
        scf.yield %next_q : i32
      }
      gpu.yield
    }) {label = "epilogue", warps = 2, registers = 160} : () -> ()
    gpu.yield
  }) : () -> ()
  return
}
