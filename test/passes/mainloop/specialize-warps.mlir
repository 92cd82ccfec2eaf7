// RUN: gemm-opt %s --gemm-specialize-warps --gemm-specialize-warps | FileCheck %s

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!floats = memref<?x?xf32, strided<[?, 1]>>
!scales = memref<3x1x64xf32>
!tile = tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
!sum = tensor<64x64xf32, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
!result = tensor<64x64xf16, #gemm.regs<{register = "2c1 2r8 8c8", lane = "4c2 8r1", warp = "4r16"}>>
#cooperative = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "cooperative", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#pingpong = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "pingpong", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#multistage = {atom = "wgmma.m64k16", tile = array<i64: 64, 64, 64>, warps = array<i64: 4, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}
#even = {copies = [], shared = {},
    roles = {producer = {warps = 4, registers = 255}, consumer = {warps = 4, registers = 255}}}
#traded = {copies = [], shared = {},
    roles = {producer = {warps = 4, registers = 32}, consumer = {warps = 8, registers = 232}}}

// Both roles count positions alike. The consumer needs the row only after its mainloop.
// CHECK-LABEL: @cooperative
// CHECK:       "gemm.specialize"() ({
// CHECK-NEXT:  "gemm.role"() ({
// CHECK-NEXT:  ^bb0
// CHECK-NEXT:    scf.for {{.*}} iter_args(%[[FIRST:.*]] = %c0_i32)
// CHECK-NEXT:      arith.muli
// CHECK-NEXT:      scf.for %[[K:.*]] = %c0_i32 to %arg3 step %c1_i32 : i32
// CHECK-NEXT:        %[[P:.*]] = arith.addi %[[FIRST]], %[[K]]
// CHECK-NEXT:        "gemm.acquire"(%{{.*}}, %[[P]])
// CHECK-NEXT:        "gemm.async_copy"
// CHECK-NEXT:        "gemm.commit"
// CHECK-NEXT:      }
// CHECK-NEXT:      arith.addi %[[FIRST]], %arg3
// CHECK:       }) {copies = 1 : i64, label = "producer", {{.*}}warps = 4 : i64}
// CHECK:       ^bb0(%{{.*}}: i32):
// CHECK-NEXT:    scf.for {{.*}} iter_args(%[[FIRST:.*]] = %c0_i32)
// CHECK-NEXT:      scf.for %[[K:.*]] = %c0_i32
// CHECK-NEXT:        %[[P:.*]] = arith.addi %[[FIRST]], %[[K]]
// CHECK-NEXT:        "gemm.wait"(%{{.*}}, %[[P]])
// CHECK-NEXT:        "gemm.local_load"
// CHECK-NEXT:        "gemm.mma"
// CHECK-NEXT:        "gemm.release"
// CHECK:           arith.muli
// CHECK:           "gemm.store"
// CHECK:         "gemm.await_stores"
// CHECK-NEXT:    gpu.yield
// CHECK-NEXT:  }) {copies = 1 : i64, label = "consumer", warps = 4 : i64}
func.func @cooperative(%x: !matrix, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #cooperative, gemm.plan = #even} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %row = arith.muli %item, %items : i32
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %row, %k) {dims = array<i64: 0, 1>, via = "cp_async", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    %y = arith.truncf %sum : !sum to !result
    "gemm.store"(%y, %x, %row, %c0) {dims = array<i64: 0, 1>} : (!result, !matrix, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  "gemm.await_stores"() : () -> ()
  return
}

// Each copy of the consumer counts every work tile and runs every other one. Its turn ends before its epilogue.
// CHECK-LABEL: @pingpong
// CHECK:       %[[TURNS:.*]] = "gemm.make_pipeline"() {consumers = ["consumer"], offset = 32816 : i64, producers = ["consumer"], stages = 2 : i64, sync = "mbarriers"}
// CHECK:       }) {copies = 1 : i64, label = "producer", {{.*}}warps = 1 : i64}
// CHECK:       ^bb0(%[[COPY:.*]]: i32):
// CHECK:         scf.for {{.*}} iter_args(%[[FIRST:.*]] = %c0_i32, %[[TURN:.*]] = %c0
// CHECK:           %[[LAST:.*]] = arith.addi %[[FIRST]], %arg3
// CHECK:           %[[OWNER:.*]] = arith.remui %[[TURN]], %c2_i32
// CHECK-NEXT:      %[[IS_OURS:.*]] = arith.cmpi eq, %[[OWNER]], %[[COPY]]
// CHECK-NEXT:      scf.if %[[IS_OURS]]
// CHECK:             %[[FOLLOWING:.*]] = arith.addi %[[TURN]], %c1_i32
// CHECK-NEXT:        "gemm.acquire"(%[[TURNS]], %[[FOLLOWING]])
// CHECK-NEXT:        scf.for
// CHECK:             "gemm.release"(%[[TURNS]], %[[TURN]])
// CHECK:             "gemm.store"{{.*}}
// CHECK-NEXT:      }
// CHECK:           scf.yield %[[LAST]],
// CHECK:       }) {copies = 2 : i64, label = "consumer", registers = 232 : i64, warps = 4 : i64}
func.func @pingpong(%x: !matrix, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #pingpong, gemm.plan = #traded} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %row = arith.muli %item, %items : i32
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %row, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    %y = arith.truncf %sum : !sum to !result
    "gemm.store"(%y, %x, %row, %c0) {dims = array<i64: 0, 1>} : (!result, !matrix, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  "gemm.await_stores"() : () -> ()
  return
}

// CHECK-LABEL: @multistage
// CHECK-NOT:   "gemm.specialize"
// CHECK:       "gemm.commit"
// CHECK-NEXT:  "gemm.wait"
func.func @multistage(%x: !matrix, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #multistage} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %row = arith.muli %item, %items : i32
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %row, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    %y = arith.truncf %sum : !sum to !result
    "gemm.store"(%y, %x, %row, %c0) {dims = array<i64: 0, 1>} : (!result, !matrix, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  "gemm.await_stores"() : () -> ()
  return
}

// One warp drives TMA, and the other three take turns to gather the scales.
// CHECK-LABEL: @scale_producer
// CHECK:       "gemm.make_pipeline"() {consumers = ["consumer"], {{.*}} producers = ["producer", "scale_producer"]
// CHECK:       "gemm.role"
// CHECK:         "gemm.acquire"
// CHECK-NEXT:    "gemm.async_copy"
// CHECK-NEXT:    "gemm.commit"
// CHECK:       }) {copies = 1 : i64, label = "producer", {{.*}}warps = 1 : i64}
// CHECK-NEXT:  "gemm.role"
// CHECK-NEXT:  ^bb0(%[[COPY:.*]]: i32):
// CHECK:         %[[OWNER:.*]] = arith.remui %[[P:.*]], %c3_i32
// CHECK-NEXT:    %[[IS_OURS:.*]] = arith.cmpi eq, %[[OWNER]], %[[COPY]]
// CHECK-NEXT:    scf.if %[[IS_OURS]]
// CHECK-NEXT:      "gemm.acquire"(%{{.*}}, %[[P]])
// CHECK-NEXT:      "gemm.async_copy_scales"
// CHECK-NEXT:      "gemm.commit"
// CHECK:       }) {copies = 3 : i64, label = "scale_producer", {{.*}}warps = 1 : i64}
// CHECK-NOT:   "gemm.async_copy
// CHECK:       "gemm.local_load_scales"
func.func @scale_producer(%x: !matrix, %s: !floats, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #cooperative, gemm.plan = #even} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 1, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %scales = "gemm.shared"() {offset = 24576} : () -> !scales
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %item, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.async_copy_scales"(%pipeline, %p, %scales, %s, %item, %k) {dims = array<i64: 0, -1>, via = "cp_async", width = 4}
          : (!gemm.pipeline, i32, !scales, !floats, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %scale = "gemm.local_load_scales"(%scales, %p) {dim = 0} : (!scales, i32) -> !sum
      %scaled = arith.mulf %acc, %scale : !sum
      %next = "gemm.mma"(%a, %a, %scaled) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    "gemm.store"(%sum, %s, %item, %c0) {dims = array<i64: 0, 1>} : (!sum, !floats, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  return
}

// After its last copy, the producer wakes the next kernel if it has made few: 112 stages of 8 KB.
// CHECK-LABEL: @wakes_if_short
// CHECK:       %[[COPIED:.*]] = scf.for
// CHECK:       %[[IS_SHORT:.*]] = arith.cmpi sle, %[[COPIED]], %c112_i32
// CHECK-NEXT:  scf.if %[[IS_SHORT]] {
// CHECK-NEXT:    "gemm.launch_dependents"
func.func @wakes_if_short(%x: !matrix, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #cooperative, gemm.plan = #even, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 2, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %item, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    %y = arith.truncf %sum : !sum to !result
    "gemm.store"(%y, %x, %item, %c0) {dims = array<i64: 0, 1>} : (!result, !matrix, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  return
}

// CHECK-LABEL: @multicast_always_wakes
// CHECK-NOT:   scf.if
// CHECK:       "gemm.launch_dependents"
func.func @multicast_always_wakes(%x: !matrix, %zero: !sum, %items: i32, %steps: i32)
    attributes {gemm.config = #cooperative, gemm.plan = #even, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %index, %count, %rank = "gemm.grid"(%items) {cluster = 2, persistent = true}
      : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  %end = scf.for %item = %index to %items step %count iter_args(%first = %c0) -> i32 : i32 {
    %sum = scf.for %k = %c0 to %steps step %c1 iter_args(%acc = %zero) -> !sum : i32 {
      %p = arith.addi %first, %k : i32
      "gemm.acquire"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.async_copy"(%pipeline, %p, %buffer, %x, %item, %k) {dims = array<i64: 0, 1>, via = "tma", width = 16, multicast = array<i64: 2, 1>}
          : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
      "gemm.commit"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      "gemm.wait"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      %a = "gemm.local_load"(%buffer, %p) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
      %next = "gemm.mma"(%a, %a, %acc) {atom = "wgmma.m64k16"} : (!tile, !tile, !sum) -> !sum
      "gemm.release"(%pipeline, %p) : (!gemm.pipeline, i32) -> ()
      scf.yield %next : !sum
    } {gemm.mainloop}
    %y = arith.truncf %sum : !sum to !result
    "gemm.store"(%y, %x, %item, %c0) {dims = array<i64: 0, 1>} : (!result, !matrix, i32, i32) -> ()
    %last = arith.addi %first, %steps : i32
    scf.yield %last : i32
  }
  return
}
