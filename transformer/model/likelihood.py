"""Token log-probabilities, and the label-smoothed cross-entropy of section 5.4.

The logits of a whole batch are its largest array, so these work on a few positions at a time.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from transformer.model.products import einsum


def _chunk(
    hidden: Float[Array, "n d"], matrix: Float[Array, "v d"], labels: Int[Array, " n"], dtype: str
) -> tuple[Float[Array, " n"], Float[Array, " n"], Float[Array, "n v"]]:
    """The labels' logits, the logarithm of the softmax's denominator, and the softmax."""
    logits = einsum("nd,vd->nv", hidden, matrix, dtype)
    highest = jax.lax.stop_gradient(logits.max(1, keepdims=True))
    exponentials = jnp.exp(logits - highest)
    # Without a barrier, XLA on a CPU takes each exponential twice.
    exponentials = jax.lax.platform_dependent(exponentials, cpu=jax.lax.optimization_barrier, default=lambda x: x)
    total = exponentials.sum(1, keepdims=True)
    label_logits = jnp.take_along_axis(logits, labels[:, None], axis=1)
    return label_logits[:, 0], (highest + jnp.log(total))[:, 0], exponentials * (1 / total)


def _split(x: Array, chunks: int) -> Array:
    """Splits along the positions, which keeps every chunk spread over the devices as the rows are."""
    x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunks)] + [(0, 0)] * (x.ndim - 2))
    return x.reshape(len(x), chunks, -1, *x.shape[2:]).swapaxes(0, 1)


def _join(x: Array, length: int) -> Array:
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :length]


def token_log_probs(
    hidden: Float[Array, "b t d"], matrix: Float[Array, "v d"], labels: Int[Array, "b t"], dtype: str, chunks: int
) -> Float[Array, "b t"]:
    """The log-probability of each label, and 0 for padding."""

    def of_chunk(piece: tuple[Array, Array]) -> Array:
        hidden, labels = piece
        label_logits, log_total, _ = _chunk(hidden.reshape(labels.size, -1), matrix, labels.ravel(), dtype)
        return jnp.where(labels != 0, (label_logits - log_total).reshape(labels.shape), 0)

    return _join(jax.lax.map(of_chunk, (_split(hidden, chunks), _split(labels, chunks))), labels.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def smoothed_cross_entropy(
    hidden: Float[Array, "b t d"],
    matrix: Float[Array, "v d"],
    labels: Int[Array, "b t"],
    smoothing: float,
    dtype: str,
    chunks: int,
) -> Float[Array, ""]:
    """The sum over real tokens of KL(target || softmax(hidden @ matrix.T)).

    The target gives the label 1 - smoothing, and shares the rest among the other tokens.
    """
    return _loss_and_gradients(hidden, matrix, labels, smoothing, dtype, chunks)[0]


def _loss_and_gradients(
    hidden: Array, matrix: Array, labels: Array, smoothing: float, dtype: str, chunks: int
) -> tuple[Array, tuple[Array, Array]]:
    """Takes each chunk's gradients while its logits exist, so they are neither kept nor recomputed."""
    true, other = 1 - smoothing, smoothing / (len(matrix) - 1)
    entropy = -true * math.log(true) - (smoothing * math.log(other) if smoothing else 0)
    every_word = matrix.sum(0)

    def add_chunk(matrix_gradient: Float[Array, "d v"], piece: tuple[Array, Array]) -> tuple[Array, Any]:
        rows, labels = piece[0].reshape(piece[1].size, -1), piece[1].ravel()
        label_logits, log_total, softmax = _chunk(rows, matrix, labels, dtype)
        losses = log_total - (true - other) * label_logits - other * (rows * every_word).sum(1) - entropy
        target = jnp.where(jnp.arange(len(matrix)) == labels[:, None], true, other)
        slope = jnp.where(labels[:, None] != 0, softmax - target, 0)
        matrix_gradient += einsum("nd,nv->dv", rows, slope, dtype)
        rows_gradient = einsum("nv,vd->nd", slope, matrix, dtype).reshape(piece[0].shape)
        return matrix_gradient, (jnp.where(labels != 0, losses, 0).sum(), rows_gradient)

    pieces = _split(hidden, chunks), _split(labels, chunks)
    matrix_gradient, (losses, hidden_gradient) = jax.lax.scan(add_chunk, jnp.zeros_like(matrix.T), pieces)
    return losses.sum(), (_join(hidden_gradient, labels.shape[1]), matrix_gradient.T)


def _scale_gradients(smoothing: float, dtype: str, chunks: int, gradients: tuple, cotangent: Array) -> tuple:
    return gradients[0] * cotangent, gradients[1] * cotangent, None


smoothed_cross_entropy.defvjp(_loss_and_gradients, _scale_gradients)
