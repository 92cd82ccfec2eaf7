// RUN: gemm-opt %s --gemm-select-atom=target=sm_80 | FileCheck %s --check-prefixes=CHECK,MMA,AMPERE
// RUN: gemm-opt %s --gemm-select-atom=target=sm_86 | FileCheck %s --check-prefixes=CHECK,MMA,AMPERE
// RUN: gemm-opt %s --gemm-select-atom=target=sm_89 | FileCheck %s --check-prefixes=CHECK,MMA,ADA
// RUN: gemm-opt %s --gemm-select-atom | FileCheck %s --check-prefixes=CHECK,HOPPER

!f16 = tensor<?x?xf16>
!fp8 = tensor<?x?xf8E4M3FN>
!i4 = tensor<?x?xi4>
!i1 = tensor<?x?xi1>
!f32 = tensor<?x?xf32>
!i32 = tensor<?x?xi32>

// CHECK-LABEL: @half
// MMA-SAME:    gemm.config = {atom = "mma.m16n8k16"}, gemm.target = "sm_8{{[069]}}"
// HOPPER-SAME: gemm.config = {atom = "wgmma.m64k16"}, gemm.target = "sm_90a"
// CHECK-NEXT:  "gemm.matmul"(%arg0, %arg1)
func.func @half(%a: !f16, %b: !f16) -> !f32 {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// Ampere has no fp8 instruction, and converts.
// CHECK-LABEL: @fp8
// AMPERE-SAME: atom = "mma.m16n8k16"
// ADA-SAME:    atom = "mma.m16n8k32.fp8"
// HOPPER-SAME: atom = "wgmma.m64k32.fp8"
func.func @fp8(%a: !fp8, %b: !fp8) -> !f32 {
  %bt = "gemm.transpose"(%b) : (!fp8) -> !fp8
  %c = "gemm.matmul"(%a, %bt) : (!fp8, !fp8) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @int4
// MMA-SAME:    atom = "mma.m16n8k64.int4"
// HOPPER-SAME: atom = "wgmma.m64k32.int8"
func.func @int4(%a: !i4, %b: !i4) -> !i32 {
  %bt = "gemm.transpose"(%b) : (!i4) -> !i4
  %c = "gemm.matmul"(%a, %bt) : (!i4, !i4) -> !i32
  return %c : !i32
}

// CHECK-LABEL: @xor
// MMA-SAME:    atom = "mma.m16n8k256.xor"
// HOPPER-SAME: atom = "wgmma.m64k256.and"
func.func @xor(%a: !i1, %b: !i1) -> !i32 {
  %bt = "gemm.transpose"(%b) : (!i1) -> !i1
  %c = "gemm.matmul"(%a, %bt) {op = "xor_popc"} : (!i1, !i1) -> !i32
  return %c : !i32
}

// A preset may name just the family. Its other fields stay.
// CHECK-LABEL: @preset
// CHECK-SAME:  gemm.config = {atom = "mma.m16n8k16", stages = 2 : i64}
func.func @preset(%a: !f16, %b: !f16) -> !f32 attributes {gemm.config = {atom = "mma", stages = 2}} {
  %c = "gemm.matmul"(%a, %b) : (!f16, !f16) -> !f32
  return %c : !f32
}

// CHECK-LABEL: @no_product
// CHECK-NOT:   gemm.
func.func @no_product(%a: !f16) -> !f16 {
  return %a : !f16
}
