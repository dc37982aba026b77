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


def _chunk_loss(hidden: Array, matrix: Array, labels: Array, smoothing: float, dtype: str) -> Array:
    logits = einsum("nd,vd->nv", hidden.reshape(labels.size, -1), matrix, dtype)
    return _token_losses(logits, labels.ravel(), smoothing).reshape(labels.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _token_losses(logits: Float[Array, "n v"], labels: Int[Array, " n"], smoothing: float) -> Float[Array, " n"]:
    true, other = 1 - smoothing, smoothing / (logits.shape[1] - 1)
    entropy = -true * math.log(true) - (smoothing * math.log(other) if smoothing else 0)
    label_logits = jnp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
    losses = jax.nn.logsumexp(logits, axis=1) - (true - other) * label_logits - other * logits.sum(1) - entropy
    return jnp.where(labels != 0, losses, 0)


@_token_losses.defjvp
def _token_losses_jvp(smoothing: float, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The gradient is softmax minus target, in one pass. Autodiff would scatter into a second array."""
    logits, labels = primals
    vocab_size = logits.shape[1]
    target = jnp.where(jnp.arange(vocab_size) == labels[:, None], 1 - smoothing, smoothing / (vocab_size - 1))
    probabilities = jnp.exp(logits - jax.nn.logsumexp(logits, axis=1, keepdims=True))
    slope = jnp.where(labels[:, None] != 0, probabilities - target, 0)
    return _token_losses(logits, labels, smoothing), (slope * tangents[0]).sum(1)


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
    pieces = _split(hidden, chunks), _split(labels, chunks)
    losses = jax.lax.map(lambda piece: _chunk_loss(piece[0], matrix, piece[1], 0.0, dtype), pieces)
    return -_join(losses, labels.shape[1])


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

    def add_chunk(matrix_gradient: Array, piece: tuple[Array, Array]) -> tuple[Array, Any]:
        loss, gradients = jax.value_and_grad(
            lambda hidden, matrix: _chunk_loss(hidden, matrix, piece[1], smoothing, dtype).sum(), argnums=(0, 1)
        )(piece[0], matrix)
        return matrix_gradient + gradients[1], (loss, gradients[0])

    pieces = _split(hidden, chunks), _split(labels, chunks)
    matrix_gradient, (losses, hidden_gradient) = jax.lax.scan(add_chunk, jnp.zeros_like(matrix), pieces)
    return losses.sum(), (_join(hidden_gradient, labels.shape[1]), matrix_gradient)


def _scale_gradients(smoothing: float, dtype: str, chunks: int, gradients: tuple, cotangent: Array) -> tuple:
    return gradients[0] * cotangent, gradients[1] * cotangent, None


smoothed_cross_entropy.defvjp(_loss_and_gradients, _scale_gradients)
