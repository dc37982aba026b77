"""The small pieces: affine maps, layer normalisation and the feed-forward network of section 3.3."""

import math

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from transformer.config import ModelConfig
from transformer.model.dropout import Noise, dropout
from transformer.model.products import einsum

LAYER_NORM_EPSILON = 1e-6


def product_dtype(config: ModelConfig) -> str:
    """The model cannot see the device, so an `auto` that nobody has settled means float32."""
    return "bfloat16" if config.dtype == "bfloat16" else "float32"


class Linear(nn.Module):
    """xW + b. `inputs` and `outputs` give each axis of W its logical name and its size."""

    inputs: tuple[tuple[str, int], ...]
    outputs: tuple[tuple[str, int], ...]
    dtype: str
    drawn_with: int = 1  # W starts as one of this many parts of a wider Glorot-uniform matrix.

    @nn.compact
    def __call__(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        names, shape = zip(*self.inputs, *self.outputs, strict=True)
        rank = len(self.inputs)
        fan_in, fan_out = math.prod(shape[:rank]), math.prod(shape[rank:])
        limit = math.sqrt(6 / (fan_in + self.drawn_with * fan_out))

        def glorot(key: Array) -> Array:
            return jax.random.uniform(key, shape, minval=-limit, maxval=limit)

        kernel = self.param("kernel", nn.with_partitioning(glorot, names))
        bias = self.param("bias", nn.with_partitioning(nn.initializers.zeros, names[rank:]), shape[rank:])
        y = einsum("ni,io->no", x.reshape(-1, fan_in), kernel.reshape(fan_in, fan_out), self.dtype)
        return (y + bias.ravel()).reshape(x.shape[:-rank] + shape[rank:])


def layer_norm(name: str) -> nn.LayerNorm:
    return nn.LayerNorm(epsilon=LAYER_NORM_EPSILON, use_fast_variance=False, name=name)


@jax.custom_jvp
def softmax(scores: Float[Array, "... k"]) -> Float[Array, "... k"]:
    """`jax.nn.softmax`, with a derivative that needs only its result."""
    return jax.nn.softmax(scores)


softmax.defjvps(lambda change, weights, _: weights * (change - (weights * change).sum(-1, keepdims=True)))


class FeedForward(nn.Module):
    """Equation 2: max(0, xW1 + b1)W2 + b2."""

    config: ModelConfig

    @nn.compact
    def __call__(self, x: Float[Array, "b t d"], noise: Noise) -> Float[Array, "b t d"]:
        config, dtype = self.config, product_dtype(self.config)
        model, inner = (("d_model", config.d_model),), (("d_ff", config.d_ff),)
        hidden = nn.relu(Linear(model, inner, dtype, name="inner")(x))
        return Linear(inner, model, dtype, name="output")(dropout(hidden, config.relu_dropout, noise))
