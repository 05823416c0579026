"""Steers XLA's fusion on a GPU. `benchmarks/step_cost.py --h100` shows the effect, without one."""

import jax


def stored[Tree](tree: Tree) -> Tree:
    """On a GPU, these arrays are written as they are, and what follows starts afresh from them.

    Otherwise XLA skips their rounding, or shares a step between two passes, and writes that in float32.
    """
    return jax.lax.platform_dependent(tree, cuda=jax.lax.optimization_barrier, default=lambda same: same)


@jax.custom_vjp
def relay(x: jax.Array) -> jax.Array:
    """`x` for one more product. Only a stored gradient is added to by the next product as it writes."""
    return x


relay.defvjp(lambda x: (x, None), lambda _, gradient: (stored(gradient),))
