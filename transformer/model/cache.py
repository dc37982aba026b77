"""What the decoder keeps from one token to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from transformer.config import ModelConfig
from transformer.model.attention import Memory


class Cache(NamedTuple):
    """Each decoder layer's keys and values. A row is one sentence, and its beams share it.

    Beam j writes position p into slot p * beams + j, and no slot ever moves. When a search reorders
    its beams it reorders only their lineage: which beam wrote each earlier position of each prefix.
    """

    source: list[Memory]
    source_mask: Bool[Array, "b s"]
    past: list[Memory]

    @staticmethod
    def visible(lineage: Int[Array, "b beams t"], position: Int[Array, " b"]) -> Bool[Array, "b beams slots"]:
        """The slots of each beam's ancestors, and its own slot at `position`."""
        rows, beams, length = lineage.shape
        times, now = jnp.arange(length), position[:, None, None]
        writers = jnp.where(times < now, lineage, jnp.where(times == now, jnp.arange(beams)[:, None], -1))
        return (writers[..., None] == jnp.arange(beams)).reshape(rows, beams, length * beams)


def empty_memory(config: ModelConfig, rows: int, slots: int) -> Memory:
    return Memory(*(jnp.zeros((rows, config.heads, slots, width)) for width in (config.d_k, config.d_v)))


def write(past: Memory, new: Memory, position: Int[Array, " b"]) -> Memory:
    """Puts each row's new keys and values, one a beam, into the slots of that row's position."""

    def write_row(old: Array, update: Array, position: Array) -> Array:
        return jax.lax.dynamic_update_slice_in_dim(old, update, position * update.shape[1], axis=1)

    return Memory(*(jax.vmap(write_row)(old, update, position) for old, update in zip(past, new, strict=True)))
