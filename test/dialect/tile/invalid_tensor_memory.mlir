// RUN: gemm-opt %s --split-input-file --verify-diagnostics

func.func @f() attributes {gemm.target = "sm_120a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  // expected-error @below {{needs tensor memory, which sm_120a lacks}}
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
func.func @f() attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  // expected-error @below {{ends at column 48, and 32 are allocated}}
  %sums = "gemm.tensor_buffer"(%memory) {column = 16} : (i32) -> !sums
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!lhs = tensor<128x16xf16, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!rhs = tensor<16x16xf16, #gemm.smem<{contiguous = 0, swizzle = 32}>>
func.func @f(%i: i32, %a: !lhs, %b: !rhs, %adds: i1) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  %p = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 16} : () -> !gemm.pipeline
  // expected-error @below {{has atom 'mma.m16n8k16', which sums in registers}}
  "gemm.mma_into"(%p, %i, %sums, %a, %b, %adds) {atom = "mma.m16n8k16"} : (!gemm.pipeline, i32, !sums, !lhs, !rhs, i1) -> ()
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!lhs = tensor<128x16xf16, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!rhs = tensor<16x8xf16, #gemm.smem<{contiguous = 0, swizzle = 32}>>
func.func @f(%i: i32, %a: !lhs, %b: !rhs, %adds: i1) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  %p = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 16} : () -> !gemm.pipeline
  // expected-error @below {{runs on 2 CTAs, and its memory is allocated for 1}}
  "gemm.mma_into"(%p, %i, %sums, %a, %b, %adds) {atom = "tcgen05.m128k16.pair"} : (!gemm.pipeline, i32, !sums, !lhs, !rhs, i1) -> ()
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!lhs = tensor<128x16xf16, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!rhs = tensor<16x8xf16, #gemm.smem<{contiguous = 0, swizzle = 32}>>
func.func @f(%i: i32, %a: !lhs, %b: !rhs, %adds: i1) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  %p = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 16} : () -> !gemm.pipeline
  // expected-error @below {{of 128x16 @ 16x8}}
  "gemm.mma_into"(%p, %i, %sums, %a, %b, %adds) {atom = "tcgen05.m128k16"} : (!gemm.pipeline, i32, !sums, !lhs, !rhs, i1) -> ()
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!lhs = tensor<128x16xf16, #gemm.smem<{contiguous = 1, swizzle = 32}>>
!rhs = tensor<16x16xf16>
func.func @f(%i: i32, %a: !lhs, %b: !rhs, %adds: i1) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  %p = "gemm.make_pipeline"() {stages = 2, sync = "mbarriers", offset = 16} : () -> !gemm.pipeline
  // expected-error @below {{needs its right operand in shared memory}}
  "gemm.mma_into"(%p, %i, %sums, %a, %b, %adds) {atom = "tcgen05.m128k16"} : (!gemm.pipeline, i32, !sums, !lhs, !rhs, i1) -> ()
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!sum = tensor<128x8xf32, #gemm.regs<{register = "2c1 2r8 2r16", lane = "4c2 8r1", warp = "4r32"}>>
func.func @f(%i: i32) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  // expected-error @below {{moves a whole stage}}
  %sum = "gemm.tensor_load"(%sums, %i) : (!sums, i32) -> !sum
  return
}

// -----

!sums = memref<2x128x16xf32, #gemm.tmem<{lanes = 0}>>
!sum = tensor<128x16xf32, #gemm.regs<{register = "2c1 2r8 2r64 2c8", lane = "4c2 8r1", warp = "4r16"}>>
func.func @f(%i: i32) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %sums = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !sums
  // expected-error @below {{a warp reaches only its own rows}}
  %sum = "gemm.tensor_load"(%sums, %i) : (!sums, i32) -> !sum
  return
}

// -----

#tmem = #gemm.tmem<{lanes = 0}>
!stages = memref<1x16x16xf8E4M3FN, #tmem>
!s = tensor<16x16xf8E4M3FN, #gemm.smem<{contiguous = 0, swizzle = 4}>>
func.func @f(%i: i32, %s: !s) attributes {gemm.target = "sm_100a"} {
  %slot = "gemm.shared"() {offset = 0} : () -> memref<1x1x4xi32>
  %memory = "gemm.tensor_alloc"(%slot) {columns = 32} : (memref<1x1x4xi32>) -> i32
  %buffer = "gemm.tensor_buffer"(%memory) {column = 0} : (i32) -> !stages
  // expected-error @below {{cannot transpose}}
  %t = "gemm.tensor_copy"(%buffer, %i, %s) : (!stages, i32, !s) -> tensor<16x16xf8E4M3FN, #tmem>
  return
}

// -----

!q = tensor<16x32xi8>
!r = tensor<32x8xi8>
!s = tensor<16x4xf8E4M3FN>
func.func @f(%q: !q, %s: !s, %r: !r) attributes {gemm.target = "sm_120a"} {
  %a = "gemm.scaled"(%q, %s) : (!q, !s) -> !q
  // expected-error @below {{has no scales on its right; mma.m16n8k64.nvfp4 takes [4, 8] scales of e4m3}}
  %c = "gemm.mma"(%a, %r) {atom = "mma.m16n8k64.nvfp4", packed = ["e2m1", "e2m1"]} : (!q, !r) -> tensor<16x8xf32>
  return
}

// -----

!s = memref<?x?xf16, strided<[?, 1]>>
func.func @f(%s: !s) {
  // expected-error @below {{as bricks of}}
  %0 = "gemm.bricks"(%s) : (!s) -> !s
  return
}
