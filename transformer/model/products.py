"""Matrix products that take `dtype` in and give float32 out, in the backward pass too.

Plain autodiff would multiply a float32 cotangent by a bfloat16 input, at float32 speed.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def _contract(spec: str, x: Array, y: Array) -> Array:
    # Accelerators round float32 inputs unless asked for the highest precision.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, x, y, precision=precision, preferred_element_type=jnp.float32)


def _contract_on_cpu(spec: str, x: Array, y: Array) -> Array:
    """XLA's fast CPU kernels take only untransposed left operands, and bfloat16 only as two matrices."""
    if x.ndim > 2:
        return _contract(spec, x.astype(jnp.float32), y.astype(jnp.float32))
    if spec[0] not in spec.partition("->")[2]:
        spec, x = spec[1] + spec[0] + spec[2:], x.T
    return _contract(spec, *lax.optimization_barrier((x, y)))


def _product(spec: str, x: Array, y: Array) -> Array:
    return lax.platform_dependent(
        x, y, cpu=functools.partial(_contract_on_cpu, spec), default=functools.partial(_contract, spec)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def einsum(spec: str, x: Float[Array, "..."], y: Float[Array, "..."], dtype: str) -> Float[Array, "..."]:
    """`jnp.einsum` of two float32 arrays, rounded to `dtype`. Each letter must occur in two of the three terms."""
    return _forward(spec, x, y, dtype)[0]


def _forward(spec: str, x: Array, y: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    x, y = x.astype(dtype), y.astype(dtype)
    return _product(spec, x, y), (x, y)


def _backward(spec: str, dtype: str, inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, y = inputs
    left, right, out = spec.replace("->", ",").split(",")
    cotangent = cotangent.astype(dtype)
    return _product(f"{out},{right}->{left}", cotangent, y), _product(f"{left},{out}->{right}", x, cotangent)


einsum.defvjp(_forward, _backward)
