"""The exact GELU, x Phi(x). JAX's goes through `erfc`, which costs a CPU several times as much as `erf`."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


def _normal_cdf(x: Array) -> Array:
    return 0.5 + 0.5 * jax.lax.erf(x * math.sqrt(0.5))


@jax.custom_jvp
def gelu(x: Float[Array, "..."]) -> Float[Array, "..."]:
    exact = x.astype(jnp.float32)
    return (exact * _normal_cdf(exact)).astype(x.dtype)


def _tangent(change: Array, _: Array, x: Array) -> Array:
    """The backward pass keeps one slope for each element."""
    exact = x.astype(jnp.float32)
    slope = _normal_cdf(exact) + exact * jnp.exp(-0.5 * exact * exact) / math.sqrt(2 * math.pi)
    return change * slope.astype(x.dtype)


gelu.defjvps(_tangent)
