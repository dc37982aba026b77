"""A matrix product that rounds its inputs, in the backward pass too.

Plain autodiff would multiply a float32 cotangent by a bfloat16 input at float32 speed, and in a layout that is slow
on a CPU. A `custom_vjp` would mend that, but rule out forward mode. So the product is a primitive of its own,
whose derivatives are more such products.
"""

import functools
import string
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

PRODUCT = Primitive("rounded_product")


def product(spec: str, x: Array, y: Array, dtype: Any, result_dtype: Any) -> Array:
    """Each letter of `spec` must stand once in two or three of its terms."""
    return PRODUCT.bind(x, y, spec=spec, dtype=jnp.dtype(dtype), result_dtype=jnp.dtype(result_dtype))


def _terms(spec: str) -> list[str]:
    return spec.replace("->", ",").split(",")


def letter_sizes(spec: str, x: Any, y: Any) -> dict[str, int]:
    left, right, _ = _terms(spec)
    return dict(zip(left + right, x.shape + y.shape, strict=True))


def _contract(spec: str, x: Array, y: Array, result_dtype: Any = jnp.float32) -> Array:
    # Accelerators round float32 inputs unless asked for the highest precision.
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, x, y, precision=precision, preferred_element_type=jnp.promote_types(x.dtype, result_dtype))


def _transposed(x: Array) -> Array:
    """A real copy. A transpose alone may become a layout in memory, for which the product falls back to float32."""
    return lax.optimization_barrier(x.mT.ravel()).reshape(x.mT.shape)


def _contract_on_cpu(spec: str, x: Array, y: Array) -> Array:
    """XLA's fast CPU kernels sum over the left operand's last axis, and take bfloat16 only as plain matrices."""
    left, right, out = _terms(spec)
    are_stacked_alike = left[:-2] == right[:-2] == out[:-2]
    are_matrices = are_stacked_alike and len(left) == len(right) == len(out) == len(set(left + right)) - 1
    if x.ndim != 2 or not are_matrices:
        x, y = x.astype(jnp.float32), y.astype(jnp.float32)
    if not are_matrices:
        return _contract(spec, x, y)
    if left[-1] in out:
        if y.size < x.size:  # Transposing is a copy, so copy the smaller.
            left, right, x, y = right, left, y, x
        if left[-1] in out:
            left, x = left[:-2] + left[-1] + left[-2], _transposed(x)
    # The barriers stop the compiler from folding those transposes back into the product.
    x, y = lax.optimization_barrier((x, y))
    natural = left[:-1] + next(axis for axis in right if axis not in left)
    result = lax.optimization_barrier(_contract(f"{left},{right}->{natural}", x, y))
    return result if natural == out else result.mT


@functools.partial(jax.jit, static_argnames=("spec", "dtype", "result_dtype"))  # Traced once a shape.
def _compute(x: Array, y: Array, *, spec: str, dtype: Any, result_dtype: Any) -> Array:
    return lax.platform_dependent(
        x.astype(dtype),
        y.astype(dtype),
        cpu=lambda x, y: _contract_on_cpu(spec, x, y).astype(result_dtype),
        default=lambda x, y: _contract(spec, x, y, result_dtype).astype(result_dtype),  # Its sums are still float32.
    )


def _result(x: Any, y: Any, *, spec: str, dtype: Any, result_dtype: Any) -> Any:
    sizes = letter_sizes(spec, x, y)
    return jax.core.ShapedArray(tuple(sizes[letter] for letter in _terms(spec)[2]), result_dtype)


def _transpose(cotangent: Any, x: Any, y: Any, *, spec: str, dtype: Any, result_dtype: Any) -> tuple[Any, Any]:
    left, right, out = _terms(spec)
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(x):
        return product(f"{out},{right}->{left}", cotangent, y, dtype, x.aval.dtype), None
    return None, product(f"{left},{out}->{right}", x, cotangent, dtype, y.aval.dtype)


def _batched(operands: Any, axes: Any, *, spec: str, **types: Any) -> tuple[Array, int]:
    letter, terms = next(letter for letter in string.ascii_letters if letter not in spec), _terms(spec)
    left, right, out = (
        term if axis is None else term[:axis] + letter + term[axis:]
        for term, axis in zip(terms, (*axes, 0), strict=True)
    )
    return PRODUCT.bind(*operands, spec=f"{left},{right}->{out}", **types), 0


PRODUCT.def_impl(_compute)
PRODUCT.def_abstract_eval(_result)
mlir.register_lowering(PRODUCT, mlir.lower_fun(_compute, multiple_results=False))
# The backward pass keeps the rounded operands, which are half the size.
ad.defjvp(
    PRODUCT,
    lambda change, _, y, **how: PRODUCT.bind(change, y.astype(how["dtype"]), **how),
    lambda change, x, _, **how: PRODUCT.bind(x.astype(how["dtype"]), change, **how),
)
ad.primitive_transposes[PRODUCT] = _transpose
batching.primitive_batchers[PRODUCT] = _batched
