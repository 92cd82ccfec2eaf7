// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @below {{needs a static 3-D memref as its result, not memref<0x64x64xi8>}}
  %0 = "gemm.shared"() {offset = 0} : () -> memref<0x64x64xi8>
  return
}

// -----

!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f() {
  // expected-error @below {{has offset 512; it needs a multiple of 1024}}
  %0 = "gemm.shared"() {offset = 512} : () -> !stages
  return
}

// -----

func.func @f() {
  // expected-error @below {{gives stages with a shared layout, or with none}}
  %0 = "gemm.shared"() {offset = 0} : () -> memref<2x8x4xf16, #gemm.regs<{lane = "4c1 8r1"}>>
  return
}

// -----

func.func @f() {
  // expected-error @below {{has 64 rows of 32 elements; its swizzle needs multiples of 8 and 64}}
  %0 = "gemm.shared"() {offset = 0} : () -> memref<2x64x32xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  return
}

// -----

func.func @f() {
  // expected-error @below {{has 0 stages; it needs at least one}}
  %0 = "gemm.make_pipeline"() {stages = 0, sync = "groups"} : () -> !gemm.pipeline
  return
}

// -----

func.func @f() {
  // expected-error @below {{has sync = 'flags'; it must be one of mbarriers, groups}}
  %0 = "gemm.make_pipeline"() {stages = 2, sync = "flags"} : () -> !gemm.pipeline
  return
}

// -----

func.func @f() {
  // expected-error @below {{needs !gemm.pipeline as its result, not i32}}
  %0 = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> i32
  return
}

// -----

func.func @f() {
  // expected-error @below {{has offset 4; barriers need a multiple of 8}}
  %0 = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 4} : () -> !gemm.pipeline
  return
}

// -----

func.func @f() attributes {gemm.target = "sm_86"} {
  // expected-error @below {{needs TMA for sync = 'mbarriers', which sm_86 lacks}}
  %0 = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  return
}

// -----

func.func @f(%pipeline: !gemm.pipeline, %i: i32) {
  // expected-error @below {{needs the result of a 'gemm.make_pipeline'}}
  "gemm.acquire"(%pipeline, %i) : (!gemm.pipeline, i32) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  // expected-error @below {{needs the result of a 'gemm.make_pipeline' as its pipeline, not i32}}
  "gemm.commit"(%i, %i) : (i32, i32) -> ()
  return
}

// -----

func.func @f(%long: i64) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  // expected-error @below {{needs i32 as its pipeline_index, not i64}}
  "gemm.release"(%pipeline, %long) : (!gemm.pipeline, i64) -> ()
  return
}

// -----

func.func @f(%i: i32) {
  %groups = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  // expected-error @below {{has pending = 2; it must be from 0 to 1}}
  "gemm.wait"(%groups, %i) {pending = 2} : (!gemm.pipeline, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %stages: !stages, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  // expected-error @below {{needs the result of a 'gemm.shared'}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
!slots = memref<4x2x2048xi8>
func.func @f(%i: i32, %q: !bytes) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{needs the result of a 'gemm.shared' with a layout as its buffer, not memref<4x2x2048xi8>}}
  "gemm.async_copy"(%pipeline, %i, %slots, %q, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !slots, !bytes, i32, i32) -> ()
  return
}

// -----

!floats = memref<?x?xf32, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %f: !floats) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{moves f16 from or to memref<?x?xf32}}
  "gemm.async_copy"(%pipeline, %i, %stages, %f, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !floats, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{has dims [-1, 1]; the last two must be 0 and 1, in either order}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: -1, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
func.func @f(%i: i32, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  // expected-error @below {{has a buffer of 3 stages on a pipeline of 2}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, memref<3x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{cannot transpose: dimension 0 is contiguous in its source, and 1 in its buffer}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: 1, 0>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %x: !matrix) {
  %groups = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs a pipeline of 'mbarriers' for via = 'tma'}}
  "gemm.async_copy"(%groups, %i, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{has multicast = [0, 1]; it needs a positive count and distance}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16, multicast = array<i64: 0, 1>}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %x: !matrix) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{copies 64 rows in 3 shares; each must be a multiple of 8, up to 256}}
  "gemm.async_copy"(%pipeline, %i, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16, multicast = array<i64: 3, 1>}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32, %q: !bytes) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{unpacks bytes of i4 to i8, or of u4 to ui8}}
  "gemm.async_copy"(%pipeline, %i, %stages, %q, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, packed = "e2m1"}
      : (!gemm.pipeline, i32, !stages, !bytes, i32, i32) -> ()
  return
}

// -----

!bytes = memref<?x?xi8, strided<[?, 1]>>
func.func @f(%i: i32, %q: !bytes) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers"} : () -> !gemm.pipeline
  %stages = "gemm.shared"() {offset = 0} : () -> memref<2x64x128xi8, #gemm.smem<{contiguous = 1, swizzle = 128}>>
  // expected-error @below {{unpacks in registers, so it needs via = 'plain'}}
  "gemm.async_copy"(%pipeline, %i, %stages, %q, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16, packed = "i4"}
      : (!gemm.pipeline, i32, memref<2x64x128xi8, #gemm.smem<{contiguous = 1, swizzle = 128}>>, !bytes, i32, i32) -> ()
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{needs the result of a 'gemm.shared' with a layout as its buffer, not memref<4x2x2048xi8>}}
  %0 = "gemm.local_load"(%slots, %i) {offset = array<i64: 0, 0>} : (!slots, i32) -> !held
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%long: i64) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs i32 as its pipeline_index, not i64}}
  %0 = "gemm.local_load"(%stages, %long) {offset = array<i64: 0, 0>} : (!stages, i64) -> !held
  return
}

// -----

!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{takes [16, 16] at [0, 64] of a tile of [64, 64]}}
  %0 = "gemm.local_load"(%stages, %i) {offset = array<i64: 0, 64>} : (!stages, i32) -> !held
  return
}

// -----

!tile = tensor<64x64xf16>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs a register layout on its result}}
  %0 = "gemm.local_load"(%stages, %i) {offset = array<i64: 0, 0>} : (!stages, i32) -> !tile
  return
}

// -----

!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{leaves its result in place, so that needs the buffer's layout}}
  %0 = "gemm.local_load"(%stages, %i) {offset = array<i64: 0, 0>}
      : (!stages, i32) -> tensor<64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 64}>>
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!tile = tensor<64x64xf16>
!slots = memref<4x2x2048xi8>
func.func @f(%tile: !tile, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{needs a register layout on its tile, not tensor<64x64xf16>}}
  "gemm.staged_store"(%tile, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 0}
      : (!tile, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%held: !held, %x: !matrix, %i: i32) {
  %stages = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs the result of a 'gemm.shared' without a layout as its staging, not memref<2x64x64xf16, #gemm.smem<{contiguous = 1 : i64, swizzle = 128 : i64}>>}}
  "gemm.staged_store"(%held, %stages, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 0}
      : (!held, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%held: !held, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{has dims [0, -1]; the last two must be 0 and 1}}
  "gemm.staged_store"(%held, %slots, %x, %i, %i) {dims = array<i64: 0, -1>, via = "plain", width = 16, stage = 0}
      : (!held, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%held: !held, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{has pending = 64; it must be from 0 to 63}}
  "gemm.staged_store"(%held, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16, stage = 0, pending = 64}
      : (!held, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%held: !held, %x: !matrix, %i: i32) attributes {gemm.target = "sm_80"} {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{needs TMA for 'pending', which sm_80 lacks}}
  "gemm.staged_store"(%held, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 0, pending = 0}
      : (!held, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%held: !held, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{has via = 'cp_async'; it must be one of tma, plain}}
  "gemm.staged_store"(%held, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "cp_async", width = 16, stage = 0}
      : (!held, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!spread = tensor<64x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1", warp = "4r16"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%spread: !spread, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{stores one warp's tile; this one has warp digits}}
  "gemm.staged_store"(%spread, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 0}
      : (!spread, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!slots = memref<4x2x2048xi8>
func.func @f(%t: tensor<16x128xf16, #gemm.regs<{register = "2c1 2r8 16c8", lane = "4c2 8r1"}>>, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{stores 4096 bytes through a stage of 2048}}
  "gemm.staged_store"(%t, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 0}
      : (tensor<16x128xf16, #gemm.regs<{register = "2c1 2r8 16c8", lane = "4c2 8r1"}>>, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!held = tensor<16x16xf16, #gemm.regs<{register = "2c1 2r8 2c8", lane = "4c2 8r1"}>>
!slots = memref<4x2x2048xi8>
func.func @f(%held: !held, %x: !matrix, %i: i32) {
  %slots = "gemm.shared"() {offset = 0} : () -> !slots
  // expected-error @below {{uses stage 2 of 2}}
  "gemm.staged_store"(%held, %slots, %x, %i, %i) {dims = array<i64: 0, 1>, via = "plain", width = 16, stage = 2}
      : (!held, !slots, !matrix, i32, i32) -> ()
  return
}

// -----

func.func @f() attributes {gemm.target = "sm_89"} {
  // expected-error @below {{needs TMA for its stores, which sm_89 lacks}}
  "gemm.await_stores"() : () -> ()
  return
}

// -----

!vectors = memref<2x1x16xf32>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{needs the result of a 'gemm.shared' with a layout as its buffer, not memref<2x1x16xf32>}}
  "gemm.mask_stage"(%buffer, %i, %i, %i) {dim = 1} : (!vectors, i32, i32, i32) -> ()
  return
}

// -----

!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{has dim = 2; it must be one of 0, 1}}
  "gemm.mask_stage"(%buffer, %i, %i, %i) {dim = 2} : (!stages, i32, i32, i32) -> ()
  return
}

// -----

!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{has per_element = 16; it must be from 1 to 8}}
  "gemm.mask_stage"(%buffer, %i, %i, %i) {dim = 1, per_element = 16} : (!stages, i32, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%x: !matrix, %i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  // expected-error @below {{is trimmed, which needs via = 'tma'}}
  "gemm.async_copy"(%pipeline, %i, %buffer, %x, %i, %i) {dims = array<i64: 0, 1>, via = "cp_async", width = 16, trimmed = true}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf16, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%x: !matrix, %i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 32768} : () -> !gemm.pipeline
  // expected-error @below {{its 'gemm.commit' must follow it in the same block}}
  "gemm.async_copy"(%pipeline, %i, %buffer, %x, %i, %i) {dims = array<i64: 0, 1>, via = "tma", width = 16, trimmed = true}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

func.func @f() attributes {gemm.target = "sm_80"} {
  // expected-error @below {{needs dependent launch, which sm_80 lacks}}
  "gemm.launch_dependents"() : () -> ()
  return
}

// -----

!sums = memref<3x16x8xf32, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%sum: !sum, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %sums = "gemm.shared"() {offset = 0} : () -> !sums
  // expected-error @below {{takes [16, 8] at [8, 0] of a tile of [16, 8]}}
  "gemm.local_store"(%pipeline, %i, %sums, %sum) {offset = array<i64: 8, 0>} : (!gemm.pipeline, i32, !sums, !sum) -> ()
  return
}
