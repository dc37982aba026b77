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
    return Memory(
        jnp.zeros((rows, config.heads, config.d_k, slots)), jnp.zeros((rows, config.heads, slots, config.d_v))
    )


@jax.vmap
def write(past: Memory, new: Memory, position: Int[Array, ""]) -> Memory:
    """Puts each row's new keys and values, one a beam, into the slots of that row's position."""
    first_slot = position * new.keys.shape[-1]
    return Memory(
        jax.lax.dynamic_update_slice_in_dim(past.keys, new.keys, first_slot, axis=-1),
        jax.lax.dynamic_update_slice_in_dim(past.values, new.values, first_slot, axis=-2),
    )
