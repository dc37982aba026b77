"""Matrix products that take `dtype` in and give float32 out, in the backward pass too.

Plain autodiff would multiply a float32 cotangent by a bfloat16 input, at float32 speed.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float


def _terms(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def _contract(spec: str, x: Array, y: Array) -> Array:
    # Accelerators round float32 inputs unless asked for the highest precision.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, x, y, precision=precision, preferred_element_type=jnp.float32)


def _contract_on_cpu(spec: str, x: Array, y: Array) -> Array:
    """XLA's fast CPU kernels sum over the left operand's last axis, and take bfloat16 only as plain matrices."""
    left, right, out = _terms(spec)
    if x.ndim > 2:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    if left[-1] in out:
        if y.size < x.size:  # Transposing is a copy, so copy the smaller.
            left, right, x, y = right, left, y, x
        left, x = left[:-2] + left[-1] + left[-2], x.mT
    # The barriers stop the compiler from folding those transposes back into the product.
    x, y = lax.optimization_barrier((x, y))
    natural = left[:-1] + next(axis for axis in right if axis not in left)
    product = lax.optimization_barrier(_contract(f"{left},{right}->{natural}", x, y))
    return product if natural == out else product.mT


@functools.partial(jax.jit, static_argnums=0)  # Traced once a shape, not once a layer.
def _product(spec: str, x: Array, y: Array) -> Array:
    return lax.platform_dependent(
        x, y, cpu=functools.partial(_contract_on_cpu, spec), default=functools.partial(_contract, spec)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def einsum(spec: str, x: Float[Array, "..."], y: Float[Array, "..."], dtype: str) -> Float[Array, "..."]:
    """`jnp.einsum` for two matrices, or stacks of them, rounded to `dtype`. The matrices are the last two axes."""
    return _forward(spec, x, y, dtype)[0]


def _forward(spec: str, x: Array, y: Array, dtype: str) -> tuple[Array, tuple[Array, Array]]:
    x, y = x.astype(dtype), y.astype(dtype)
    return _product(spec, x, y), (x, y)


def _backward(spec: str, dtype: str, inputs: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    (left, right, out), (x, y) = _terms(spec), inputs
    cotangent = cotangent.astype(dtype)
    return _product(f"{out},{right}->{left}", cotangent, y), _product(f"{left},{out}->{right}", x, cotangent)


einsum.defvjp(_forward, _backward)
