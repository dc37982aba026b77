"""Self-attention in a search with many beams, where looking at every beam's slots would cost their number squared."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from transformer.model.attention import Context, Memory
from transformer.model.dropout import Noise

WIDE = 32  # Up to this many beams, a mask over all slots costs less than copying each beam's own.


def attend_to_ancestors(
    attention: Any, x: Float[Array, "b beams d"], memory: Memory, context: Context, noise: Noise
) -> Float[Array, "b beams d"]:
    """`attention(x, memory, context, noise)`. With many beams, each becomes a row that holds only its own slots."""
    rows, beams, width = x.shape
    if beams <= WIDE or context.has_prompt:
        return attention(x, memory, context, noise)
    by_position = context.mask.reshape(rows * beams, -1, beams)
    slots = (jnp.arange(by_position.shape[1]) * beams + by_position.argmax(-1)).reshape(rows, beams, -1)

    def own(array: Float[Array, "b h slots e"]) -> Float[Array, "rows h t e"]:
        gathered = jax.vmap(lambda row, chosen: row[:, chosen])(array, slots)
        return jax.lax.collapse(gathered.swapaxes(1, 2), 0, 2)

    mask = by_position.any(-1)[:, None]
    bias = None if context.bias is None else context.bias[..., ::beams].repeat(beams, 0)
    alone = Context(mask, context.positions.repeat(beams, 0), context.key_positions[:, ::beams], bias)
    outputs = attention(x.reshape(-1, 1, width), Memory(own(memory.keys.mT).mT, own(memory.values)), alone, noise)
    return outputs.reshape(x.shape)
