// RUN: gemm-opt %s --split-input-file --verify-diagnostics --gemm-select-atom=target=sm_100a

!h = tensor<?x?xf16>
// expected-error @below {{tcgen05.m128k16.pair needs a multiple of 2 CTAs along M; got 1x1}}
func.func @f(%a: !h) -> tensor<?x?xf32> attributes {gemm.config = {atom = "tcgen05.m128k16.pair",
    tile = array<i64: 128, 64, 64>, cluster = array<i64: 1, 1>}} {
  %c = "gemm.matmul"(%a, %a) : (!h, !h) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

!h = tensor<?x?xf16>
// expected-error @below {{tcgen05.m128k16 takes a cluster of 1x1; got 1x2}}
func.func @f(%a: !h) -> tensor<?x?xf32> attributes {gemm.config = {atom = "tcgen05.m128k16",
    tile = array<i64: 128, 64, 64>, cluster = array<i64: 1, 2>}} {
  %c = "gemm.matmul"(%a, %a) : (!h, !h) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

!h = tensor<?x?xf16>
// expected-error @below {{tcgen05.m128k16.pair needs TMA for all its copies}}
func.func @f(%a: !h {gemm.align = 8}) -> tensor<?x?xf32> attributes {gemm.config = {
    atom = "tcgen05.m128k16.pair", tile = array<i64: 128, 64, 64>}} {
  %c = "gemm.matmul"(%a, %a) : (!h, !h) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}

// -----

!h = tensor<?x?xf16>
// expected-error @below {{tcgen05.m128k16 takes the cooperative schedule; got pingpong}}
func.func @f(%a: !h) -> tensor<?x?xf32> attributes {gemm.config = {atom = "tcgen05",
    tile = array<i64: 128, 64, 64>, schedule = "pingpong"}} {
  %c = "gemm.matmul"(%a, %a) : (!h, !h) -> tensor<?x?xf32>
  return %c : tensor<?x?xf32>
}
