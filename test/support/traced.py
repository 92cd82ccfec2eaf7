"""Arrays and checks for tests of traced functions."""

import numpy as np

import gemmc
from gemmc.frontend.specialize.to_mlir import emit_module
from gemmc.runtime.views import aligned_bytes


def array(*shape, dtype=np.float16, seed=0):
    """Random multiples of 1/8, which every float type holds and sums exactly; 16-byte aligned."""
    values = np.random.default_rng([seed, *shape]).integers(-16, 17, shape)
    if np.dtype(dtype).kind not in "iub":
        values = values / 8
    result = aligned_bytes(values.size * np.dtype(dtype).itemsize).view(dtype).reshape(shape)
    result[...] = values > 0 if dtype is bool else values
    return result


def widened(value):
    is_float = isinstance(value, np.ndarray) and value.dtype.kind not in "iub"
    return value.astype(np.float64) if is_float else value


def assert_like_numpy(function, *args, expected=None, run="reference", tolerance=1e-6):
    """Compares with `function`, or `expected`, applied by NumPy itself to float64 arrays."""
    jitted = gemmc.jit(function)
    found = jitted.reference(*args) if run == "reference" else jitted(*args)
    with np.errstate(all="ignore"):
        wanted = (expected or function)(*map(widened, args))
    assert isinstance(found, tuple) == isinstance(wanted, tuple)
    pairs = zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]
    for actual, desired in pairs:
        assert actual.shape == np.shape(desired)
        np.testing.assert_allclose(widened(actual), desired, rtol=tolerance, atol=tolerance)
    return found


def specialization_of(function, *args, out=None, target=None):
    """What a call would compile, without compiling it."""
    jitted = gemmc.jit(function, target=target)
    return jitted._specialize(jitted._trace(args, (), None if out is None else [out]))


def mlir_of(function, *args, out=None, locations=False):
    module, _ = emit_module(specialization_of(function, *args, out=out).problem)
    return module.operation.get_asm(enable_debug_info=locations)
