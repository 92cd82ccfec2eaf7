// RUN: gemm-opt %s --gemm-stage-sums --gemm-stage-sums | FileCheck %s
// RUN: gemm-opt %s --gemm-stage-sums --gemm-specialize-warps | FileCheck %s --check-prefix=ROLES

!matrix = memref<?x?xf16, strided<[?, 1]>>
!floats = memref<?x?xf32, strided<[?, 1]>>
#along_k = #gemm.smem<{contiguous = 1, swizzle = 32}>
#down_k = #gemm.smem<{contiguous = 0, swizzle = 32}>
!stages = memref<3x128x16xf16, #along_k>
!lhs = tensor<128x16xf16, #along_k>
!rhs = tensor<16x32xf16, #down_k>
!half = tensor<16x16xf16, #down_k>
!sum = tensor<128x32xf32, #gemm.regs<{register = "2c1 2r8 2r16 4c8", lane = "4c2 8r1", warp = "4r32"}>>
#config = {atom = "tcgen05.m128k16", tile = array<i64: 128, 32, 16>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#plan = {copies = [], shared = {tensor_address = {offset = 16384, bytes = 16}}, tensor = {sums = 64},
    roles = {producer = {warps = 4, registers = 255}, consumer = {warps = 4, registers = 255}}}
#scaled = {copies = [], shared = {tensor_address = {offset = 16384, bytes = 16}}, tensor = {sums = 64, scales = 24},
    roles = {producer = {warps = 4, registers = 255}, consumer = {warps = 4, registers = 255}}}

// The second pipeline's barriers follow the first's, and its index counts the work tiles.
// CHECK-LABEL: @totals
// CHECK:       %[[MEMORY:.*]] = "gemm.tensor_alloc"({{.*}}) {columns = 64 : i64, ctas = 2 : i64}
// CHECK-NEXT:  %[[SUMS:.*]] = "gemm.tensor_buffer"(%[[MEMORY]]) {column = 0 : i64} : (i32) -> memref<2x128x32xf32,
// CHECK-NEXT:  %[[P:.*]] = "gemm.make_pipeline"() {offset = 16448 : i64, stages = 2 : i64
// CHECK:       scf.for {{.*}} iter_args(%{{.*}} = %c0{{[_a-z0-9]*}}, %[[T:.*]] = %c0
// CHECK-NEXT:    "gemm.acquire"(%[[P]], %[[T]])
// CHECK-NEXT:    scf.for %[[K:.*]] = %c0_i32 to %[[STEPS:.*]] step %c1_i32 : i32
// CHECK-NEXT:      %[[ADDS:.*]] = arith.cmpi sgt, %[[K]], %c0
// CHECK:           "gemm.mma_into"(%[[P]], %[[T]], %[[SUMS]], %{{.*}}, %{{.*}}, %[[ADDS]])
// CHECK:         %[[ANY:.*]] = arith.cmpi slt, %c0_i32, %[[STEPS]]
// CHECK-NEXT:    "gemm.commit"(%[[P]], %[[T]])
// CHECK-NEXT:    "gemm.wait"(%[[P]], %[[T]])
// CHECK-NEXT:    %[[SUM:.*]] = "gemm.tensor_load"(%[[SUMS]], %[[T]], %[[ANY]])
// CHECK-NEXT:    "gemm.release"(%[[P]], %[[T]])
// CHECK-NEXT:    "gemm.store"(%[[SUM]],
// CHECK:       "gemm.tensor_free"(%[[MEMORY]])

// The producer outlives the last releases. Only a pair's first CTA issues. The consumer has no k-loop.
// ROLES-LABEL: @totals
// ROLES:       %[[OPERANDS:.*]] = "gemm.make_pipeline"() {consumers = ["issuer"], {{.*}}producers = ["producer"]
// ROLES:       %[[SUMS:.*]] = "gemm.make_pipeline"() {consumers = ["consumer"], {{.*}}producers = ["issuer"]
// ROLES:       "gemm.async_copy"
// ROLES:       scf.for %{{.*}} = %c0{{.*}} to %c3
// ROLES:         "gemm.acquire"(%[[OPERANDS]],
// ROLES:       label = "producer", warps = 1
// ROLES:       "gemm.acquire"(%[[SUMS]],
// ROLES:       "gemm.wait"(%[[OPERANDS]],
// ROLES:       "gemm.mma_into"
// ROLES-NEXT:  "gemm.release"(%[[OPERANDS]],
// ROLES:       "gemm.commit"(%[[SUMS]],
// ROLES:       label = "issuer", leads = true, warps = 1
// ROLES:       scf.for
// ROLES-NOT:   scf.for
// ROLES:       "gemm.wait"(%[[SUMS]],
// ROLES-NEXT:  "gemm.tensor_load"
// ROLES-NEXT:  "gemm.release"(%[[SUMS]],
// ROLES:       label = "consumer", warps = 4
// ROLES:       "gemm.tensor_free"
func.func @totals(%x: !matrix, %y: !floats, %b: !half, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #config, gemm.plan = #plan, gemm.target = "sm_100a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 2, persistent = true} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 16400} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %item, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !lhs
      %next = "gemm.mma"(%a, %b, %acc) {atom = "tcgen05.m128k16.pair"} : (!lhs, !half, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>} : (!sum, !floats, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  return
}

// Each k-tile's sum takes a stage, and the total stays in registers.
// CHECK-LABEL: @partial_sums
// CHECK:       %[[SUMS:.*]] = "gemm.tensor_buffer"
// CHECK-NEXT:  %[[P:.*]] = "gemm.make_pipeline"
// CHECK:       scf.for %[[K:.*]] = %c0{{.*}} iter_args(%[[TOTAL:.*]] = %arg3)
// CHECK:         "gemm.acquire"(%[[P]], %[[K]])
// CHECK:         "gemm.mma_into"(%[[P]], %[[K]], %[[SUMS]], %arg1, %arg2, %false)
// CHECK:         "gemm.mma_into"(%[[P]], %[[K]], %[[SUMS]], %arg1, %arg2, %true)
// CHECK-NEXT:    "gemm.commit"(%[[P]], %[[K]])
// CHECK-NEXT:    "gemm.wait"(%[[P]], %[[K]])
// CHECK-NEXT:    %[[PART:.*]] = "gemm.tensor_load"(%[[SUMS]], %[[K]])
// CHECK-NEXT:    "gemm.release"(%[[P]], %[[K]])
// CHECK-NEXT:    arith.addf %[[TOTAL]], %[[PART]]
func.func @partial_sums(%y: !floats, %a: !lhs, %b: !rhs, %zero: !sum, %n: i32)
    attributes {gemm.config = #config, gemm.plan = #plan, gemm.target = "sm_100a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%n) {cluster = 1, persistent = true} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 16400} : () -> !gemm.pipeline
  scf.for %item = %c0 to %c1 step %c1 : i32 {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      "gemm.acquire"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      %first = "gemm.mma"(%a, %b) {atom = "tcgen05.m128k16"} : (!lhs, !rhs) -> !sum
      %second = "gemm.mma"(%a, %b, %first) {atom = "tcgen05.m128k16"} : (!lhs, !rhs, !sum) -> !sum
      %next = arith.addf %acc, %second : !sum
      "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>} : (!sum, !floats, i32, i32) -> ()
  }
  return
}

!q = tensor<128x32xi8, #along_k>
!r = tensor<32x32xi8, #down_k>
!s = tensor<128x4xf8E4M3FN, #gemm.smem<{contiguous = 1, swizzle = 4}>>
!t = tensor<4x32xf8E4M3FN, #gemm.smem<{contiguous = 0, swizzle = 4}>>

// The scales have columns for each of the operands' stages, and take the operands' index.
// CHECK-LABEL: @block_scales
// CHECK:       "gemm.tensor_alloc"({{.*}}) {columns = 128 : i64, ctas = 1 : i64}
// CHECK:       %[[S:.*]] = "gemm.tensor_buffer"({{.*}}) {column = 64 : i64} : (i32) -> memref<3x128x4xf8E4M3FN,
// CHECK-NEXT:  %[[T:.*]] = "gemm.tensor_buffer"({{.*}}) {column = 76 : i64} : (i32) -> memref<3x4x32xf8E4M3FN,
// CHECK:       "gemm.wait"(%{{.*}}, %[[K:.*]]) :
// CHECK-NEXT:  %[[LEFT:.*]] = "gemm.tensor_copy"(%[[S]], %[[K]], %arg2)
// CHECK:       "gemm.scaled"(%arg1, %[[LEFT]])
// CHECK-NEXT:  %[[RIGHT:.*]] = "gemm.tensor_copy"(%[[T]], %[[K]], %arg4)
// CHECK:       "gemm.scaled"(%arg3, %[[RIGHT]])
// CHECK-NEXT:  "gemm.mma_into"
func.func @block_scales(%y: !floats, %q: !q, %s: !s, %r: !r, %t: !t, %zero: !sum, %n: i32)
    attributes {gemm.config = #config, gemm.plan = #scaled, gemm.target = "sm_100a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%n) {cluster = 1, persistent = true} : (i32) -> (i32, i32, i32)
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 16400} : () -> !gemm.pipeline
  scf.for %item = %c0 to %c1 step %c1 : i32 {
    %sum = scf.for %k = %c0 to %n step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      "gemm.acquire"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      "gemm.commit"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.scaled"(%q, %s) : (!q, !s) -> !q
      %b = "gemm.scaled"(%r, %t) : (!r, !t) -> !r
      %next = "gemm.mma"(%a, %b, %acc) {atom = "tcgen05.m128k64.nvfp4", packed = ["e2m1", "e2m1"]} : (!q, !r, !sum) -> !sum
      "gemm.release"(%pipeline, %k) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %y, %item, %c0) {dims = array<i64: 0, 1>} : (!sum, !floats, i32, i32) -> ()
  }
  return
}
