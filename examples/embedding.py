"""gemmc inside another compiler's pipeline: it takes the product, and the host keeps the rest."""

import numpy as np
from mlir import ir
from mlir.passmanager import PassManager

from gemmc.frontend.embedding import Backend

PROGRAM = """
!T = tensor<64x64xf32>
func.func @classify(%x: tensor<64x96xf16>, %w: tensor<96x64xf16>, %c: !T) -> !T {
  %sum = linalg.matmul ins(%x, %w : tensor<64x96xf16>, tensor<96x64xf16>) outs(%c : !T) -> !T
  %empty = tensor.empty() : !T
  %logits = linalg.tanh ins(%sum : !T) outs(%empty : !T) -> !T
  %p = linalg.softmax dimension(1) ins(%logits : !T) outs(%empty : !T) -> !T
  return %p : !T
}
"""

with ir.Context() as context:
    module = ir.Module.parse(PROGRAM)
    backend = Backend(context)
    manager = PassManager("builtin.module")
    manager.add("cse")  # The host's own passes go anywhere.
    backend.add_import(manager)
    backend.add_compilation(manager)
    manager.add("canonicalize")
    manager.run(module.operation)
    print(module)  # It now calls @classify_gemm0, which is only declared.

print(*backend.remarks, sep="\n")
kernel = backend.kernels["classify_gemm0"]
variant = kernel.program.variants[0]
for launch in variant.launches:
    print(f"{launch.entry} on {variant.target}: {launch.threads} threads, {launch.blocks} blocks")

# A host may launch it from that description, from a C header, or as here through gemmc's runtime.
random = np.random.default_rng(0)
x, w = (random.normal(0, 0.3, shape).astype(np.float16) for shape in [(64, 96), (96, 64)])
c = random.normal(size=(64, 64)).astype(np.float32)
np.testing.assert_allclose(kernel(x, w, c), np.tanh(x.astype(float) @ w + c), atol=1e-4)
print("The kernel matches NumPy.")
