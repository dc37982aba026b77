"""GNMT's coverage penalty (Wu et al. 2016, Equation 14), on source tokens that an output has not attended to."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from transformer.errors import UserError
from transformer.model.interface import attention_by_layer

NEEDS_ATTENTION = "decode.coverage_penalty needs a model with attention to an encoder. Set it to 0."


def start(real: Bool[Array, "b s"], beam_size: int) -> Float[Array, "b beams s"]:
    """Padding needs no attention."""
    return jnp.repeat(jnp.where(real, 0, 1.0)[:, None], beam_size, axis=1)


def mean_attention(sown_by_each_model: Sequence[Any]) -> Float[Array, "b beams s"]:
    """Of the last layer, over its heads, and over the models that have attention."""
    by_model = [layers[-1] for sown in sown_by_each_model if (layers := attention_by_layer(sown, "cross"))]
    if not by_model:
        raise UserError(NEEDS_ATTENTION)
    return jnp.mean(jnp.stack([weights.astype(jnp.float32).mean(1) for weights in by_model]), 0)


def penalty(attended: Float[Array, "... s"], beta: float) -> Float[Array, "..."]:
    """It is added to a score, and is never positive."""
    return beta * jnp.log(jnp.clip(attended, 1e-30, 1)).sum(-1)
