// RUN: %readable-opt %s --gemm-select-atom --gemm-select-tiling --gemm-select-stages --gemm-tile \
// RUN:   --gemm-schedule-tiles --config=split_k=1,swap_ab=false | %readable-opt | FileCheck %s
// RUN: %readable-opt %s --plain | FileCheck %s --check-prefix=PLAIN

// Names come from the source, from the ops' fields and from loops, and survive a second parse.
// CHECK:      func.func @f(%x: memref<{{.*}}, %w: memref<
// CHECK:      %x_size1 = "gemm.extent"(%x) {dim = 1
// CHECK:      %index, %count, %rank = "gemm.grid"
// CHECK:      scf.for %work_tile = %index to %{{.*}} step %count
// CHECK:      %acc = scf.for %k_tile = {{.*}} to %k_tiles step {{.*}} iter_args(%acc_1 =
// CHECK:      "gemm.load"(%x, %row, %k)
// CHECK:      "gemm.load"(%w, %k, %column)
// CHECK:      "gemm.mma"(%lhs, %rhs, %acc_1)
// CHECK:      %squares = arith.mulf %acc, %acc

// PLAIN:      %0 = "gemm.matmul"(%arg0, %arg1)
func.func @f(%x: tensor<?x?xf16>, %w: tensor<?x?xf16>) -> tensor<?x?xf32> {
  %y = "gemm.matmul"(%x, %w) : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf32>
  %squares = arith.mulf %y, %y : tensor<?x?xf32>
  return %squares : tensor<?x?xf32>
}
