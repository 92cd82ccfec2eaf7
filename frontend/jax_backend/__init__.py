"""A jitted function under JAX's transforms: `jax.jit`, `grad`, `vmap` and `shard_map`.

Nothing else in gemmc imports this package unless JAX is tracing a call.
"""

from gemmc.frontend.jax_backend.jitted import call_traced

__all__ = ["call_traced"]
