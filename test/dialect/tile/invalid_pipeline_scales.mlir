// RUN: gemm-opt %s --split-input-file --verify-diagnostics

!matrix = memref<?x?xf32, strided<[?, 1]>>
!stages = memref<2x64x64xf16, #gemm.smem<{contiguous = 1, swizzle = 128}>>
func.func @f(%x: !matrix, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !stages
  // expected-error @below {{needs the result of a 'gemm.shared' without a layout as its buffer, not memref<2x64x64xf16, #gemm.smem<{contiguous = 1 : i64, swizzle = 128 : i64}>>}}
  "gemm.async_copy_scales"(%pipeline, %i, %buffer, %x, %i, %i)
      {dims = array<i64: 0, -1>, via = "cp_async", width = 4}
      : (!gemm.pipeline, i32, !stages, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!vectors = memref<2x1x16xf32>
func.func @f(%x: !matrix, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{has granule = 16; it must be from 1 to 8}}
  "gemm.async_copy_scales"(%pipeline, %i, %buffer, %x, %i, %i)
      {dims = array<i64: 0, -1>, via = "cp_async", width = 4, block = 8, granule = 16}
      : (!gemm.pipeline, i32, !vectors, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!vectors = memref<2x1x16xf32>
func.func @f(%x: !matrix, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{copies along at most one dimension}}
  "gemm.async_copy_scales"(%pipeline, %i, %buffer, %x, %i, %i)
      {dims = array<i64: 0, 1>, via = "cp_async", width = 4}
      : (!gemm.pipeline, i32, !vectors, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!vectors = memref<2x1x16xf32>
func.func @f(%x: !matrix, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{has via = 'plain'; it must be one of cp_async}}
  "gemm.async_copy_scales"(%pipeline, %i, %buffer, %x, %i, %i)
      {dims = array<i64: 0, -1>, via = "plain", width = 4}
      : (!gemm.pipeline, i32, !vectors, !matrix, i32, i32) -> ()
  return
}

// -----

!matrix = memref<?x?xf32, strided<[?, 1]>>
!vectors = memref<2x1x16xf32>
func.func @f(%x: !matrix, %i: i32) {
  %pipeline = "gemm.make_pipeline"() {stages = 2, sync = "groups"} : () -> !gemm.pipeline
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{has width = 16, but its entries are not such runs}}
  "gemm.async_copy_scales"(%pipeline, %i, %buffer, %x, %i, %i)
      {dims = array<i64: 0, -1>, via = "cp_async", width = 16}
      : (!gemm.pipeline, i32, !vectors, !matrix, i32, i32) -> ()
  return
}

// -----

!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
!vectors = memref<2x1x16xf32>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{needs i1 as its condition, not i32}}
  %0 = "gemm.local_load_scales"(%buffer, %i, %i) {dim = 0} : (!vectors, i32, i32) -> !sum
  return
}

// -----

!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
!vectors = memref<2x1x16xf32>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{has dim = 2; it must be from -1 to 1}}
  %0 = "gemm.local_load_scales"(%buffer, %i) {dim = 2} : (!vectors, i32) -> !sum
  return
}

// -----

!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<2x1x16xf16>
  // expected-error @below {{takes f32 from memref<2x1x16xf16>}}
  %0 = "gemm.local_load_scales"(%buffer, %i) {dim = 0} : (memref<2x1x16xf16>, i32) -> !sum
  return
}

// -----

!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
!vectors = memref<2x1x16xf32>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> !vectors
  // expected-error @below {{cannot cover its result with 16 entries of 1}}
  %0 = "gemm.local_load_scales"(%buffer, %i) {dim = 1} : (!vectors, i32) -> !sum
  return
}

// -----

!sum = tensor<16x8xf32, #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>>
func.func @f(%i: i32) {
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<2x1x4xf32>
  // expected-error @below {{has granule = 4, which a warp's lanes straddle}}
  %0 = "gemm.local_load_scales"(%buffer, %i) {dim = 0, granule = 4} : (memref<2x1x4xf32>, i32) -> !sum
  return
}
