"""Checks `gemm-swap-operands` against the evaluator."""

import numpy as np
from mlir import ir
from support.traced import specialization_of

from gemmc.dialect.analysis.signature import requirements, signature_of
from gemmc.dialect.analysis.to_workload import describe
from gemmc.dialect.evaluator import evaluate
from gemmc.dialect.ir import attributes
from gemmc.dialect.verify.function import verify
from gemmc.frontend.specialize.to_mlir import emit_module
from gemmc.passes.configure.swap_operands import SwapOperands
from gemmc.tools.check.random_arguments import random_arguments


def assert_swap_keeps_results(function, *args):
    """Nothing that the caller sees may change: results, signature, guard or workload."""
    specialization = specialization_of(function, *args)
    module, traced = emit_module(specialization.problem)
    with module.context, ir.Location.unknown():
        arguments = random_arguments(traced, specialization.sizes, seed=0)
        results = evaluate(traced, arguments)
        facts = signature_of(traced), set(requirements(traced)), describe(traced)
        attributes.write(traced, "gemm.config", {"swap_ab": True})
        SwapOperands().run_on_function(traced)
        module.operation.verify()
        verify(module.operation)
        assert attributes.read(traced, "gemm.swapped")
        assert (signature_of(traced), set(requirements(traced)), describe(traced)) == facts
        for found, wanted in zip(evaluate(traced, arguments), results, strict=True):
            np.testing.assert_allclose(found.astype(float), wanted.astype(float), 1e-6, 1e-6)
