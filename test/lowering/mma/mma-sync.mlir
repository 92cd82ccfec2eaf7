// RUN: gemm-opt %s --convert-gemm-to-nvvm | FileCheck %s

#sum = #gemm.regs<{register = "2c1 2r8", lane = "4c2 8r1"}>
#lhs8 = #gemm.regs<{register = "4c1 2r8 2c16", lane = "4c4 8r1"}>
#rhs8 = #gemm.regs<{register = "4r1 2r16", lane = "4r4 8c1"}>
#lhs16 = #gemm.regs<{register = "2c1 2r8 2c8 2c16", lane = "4c2 8r1"}>
#rhs16 = #gemm.regs<{register = "2r1 2r8 2r16", lane = "4r2 8c1"}>
#lhs32 = #gemm.regs<{register = "2r8 2c4", lane = "4c1 8r1"}>
#rhs32 = #gemm.regs<{register = "2r4", lane = "4r1 8c1"}>
#config = {atom = "mma.m16n8k16", tile = array<i64: 16, 8, 16>, warps = array<i64: 1, 1>,
    schedule = "multistage", stages = 3, cluster = array<i64: 1, 1>, raster = 1, split_k = 1, swap_ab = false}

// K = 32 takes two instructions.
// CHECK-LABEL:   gpu.module @half [#nvvm.target<O = 3, chip = "sm_80",
// CHECK:         llvm.func @gemmc_half(%{{.*}}: f16, %{{.*}}: f16) {{.*}} nvvm.maxntid = array<i32: 32, 1, 1>
// CHECK-COUNT-2: nvvm.mma.sync {{.*}} #nvvm.shape<m = 16, n = 8, k = 16>} : (vector<2xf16>, vector<2xf16>, f32)
// CHECK-NOT:     nvvm.mma.sync
func.func @half(%a: f16, %b: f16) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (f16) -> tensor<16x32xf16, #lhs16>
  %rhs = "gemm.splat"(%b) : (f16) -> tensor<32x8xf16, #rhs16>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k16"}
      : (tensor<16x32xf16, #lhs16>, tensor<32x8xf16, #rhs16>) -> tensor<16x8xf32, #sum>
  return
}

// CHECK-LABEL: gpu.module @tf32
// CHECK:       nvvm.mma.sync {{.*}}<tf32>{{.*}} #nvvm.shape<m = 16, n = 8, k = 8>
func.func @tf32(%a: f32, %b: f32) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (f32) -> tensor<16x8xf32, #lhs32>
  %rhs = "gemm.splat"(%b) : (f32) -> tensor<8x8xf32, #rhs32>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k8.tf32"}
      : (tensor<16x8xf32, #lhs32>, tensor<8x8xf32, #rhs32>) -> tensor<16x8xf32, #sum>
  return
}

// CHECK-LABEL: gpu.module @f64
// CHECK:       mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64
func.func @f64(%a: f64, %b: f64) attributes {gemm.config = #config, gemm.target = "sm_90a"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (f64) -> tensor<16x8xf64, #lhs32>
  %rhs = "gemm.splat"(%b) : (f64) -> tensor<8x8xf64, #rhs32>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k8.f64"}
      : (tensor<16x8xf64, #lhs32>, tensor<8x8xf64, #rhs32>) -> tensor<16x8xf64, #sum>
  return
}

// CHECK-LABEL: gpu.module @fp8
// CHECK:       mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e5m2.f16
func.func @fp8(%a: f8E4M3FN, %b: f8E5M2) attributes {gemm.config = #config, gemm.target = "sm_89"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (f8E4M3FN) -> tensor<16x32xf8E4M3FN, #lhs8>
  %rhs = "gemm.splat"(%b) : (f8E5M2) -> tensor<32x8xf8E5M2, #rhs8>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k32.fp8"}
      : (tensor<16x32xf8E4M3FN, #lhs8>, tensor<32x8xf8E5M2, #rhs8>) -> tensor<16x8xf16, #sum>
  return
}

// CHECK-LABEL: gpu.module @int8
// CHECK:       nvvm.mma.sync {{.*}}<wrapped>{{.*}}<u8>{{.*}}<s8>{{.*}} k = 32>
func.func @int8(%a: ui8, %b: i8) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (ui8) -> tensor<16x32xui8, #lhs8>
  %rhs = "gemm.splat"(%b) : (i8) -> tensor<32x8xi8, #rhs8>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k32.int8"}
      : (tensor<16x32xui8, #lhs8>, tensor<32x8xi8, #rhs8>) -> tensor<16x8xi32, #sum>
  return
}

// CHECK-LABEL: gpu.module @int4
// CHECK:       nvvm.mma.sync {{.*}}<s4>{{.*}}<u4>{{.*}} k = 64>
func.func @int4(%a: i8, %b: i8) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (i8) -> tensor<16x32xi8, #lhs8>
  %rhs = "gemm.splat"(%b) : (i8) -> tensor<32x8xi8, #rhs8>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k64.int4", packed = ["i4", "u4"]}
      : (tensor<16x32xi8, #lhs8>, tensor<32x8xi8, #rhs8>) -> tensor<16x8xi32, #sum>
  return
}

// CHECK-LABEL: gpu.module @bits
// CHECK:       nvvm.mma.sync {{.*}}<xor_popc>{{.*}}<b1>{{.*}} k = 256>
func.func @bits(%a: i8, %b: i8) attributes {gemm.config = #config, gemm.target = "sm_80"} {
  %c0 = arith.constant 0 : i32
  %c1 = arith.constant 1 : i32
  %grid:3 = "gemm.grid"(%c1) {cluster = 1, persistent = false} : (i32) -> (i32, i32, i32)
  %buffer = "gemm.shared"() {offset = 0} : () -> memref<1x1x1024xi8>
  %pipeline = "gemm.make_pipeline"() {stages = 3, sync = "groups"} : () -> !gemm.pipeline
  %lhs = "gemm.splat"(%a) : (i8) -> tensor<16x32xi8, #lhs8>
  %rhs = "gemm.splat"(%b) : (i8) -> tensor<32x8xi8, #rhs8>
  %c = "gemm.mma"(%lhs, %rhs) {atom = "mma.m16n8k256.xor", packed = ["b1", "b1"]}
      : (tensor<16x32xi8, #lhs8>, tensor<32x8xi8, #rhs8>) -> tensor<16x8xi32, #sum>
  return
}

// CHECK-LABEL: func.func @no_product
func.func @no_product() {
  return
}
