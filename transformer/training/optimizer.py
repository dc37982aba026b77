"""Section 5.3: Adam, with warmup and an inverse square root."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float

from transformer.config import Config


def learning_rate(d_model: int, warmup_steps: int, scale: float = 1.0) -> optax.Schedule:
    """Equation 3: rise linearly for `warmup_steps`, then fall as 1/sqrt(step)."""

    def schedule(count: ArrayLike) -> Float[Array, ""]:
        step = jnp.asarray(count, jnp.float32) + 1  # optax counts from 0; the paper's first step is 1.
        return scale * d_model**-0.5 * jnp.minimum(step**-0.5, step * warmup_steps**-1.5)

    return schedule


def make_optimizer(config: Config) -> tuple[optax.GradientTransformation, optax.Schedule]:
    settings = config.optimizer
    schedule = learning_rate(config.model.d_model, settings.warmup_steps, settings.rate_scale)
    chain = optax.named_chain(
        ("clip", optax.clip_by_global_norm(settings.clip_norm) if settings.clip_norm else optax.identity()),
        ("adam", optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)),
        (
            "decay",
            optax.add_decayed_weights(settings.weight_decay, _decays) if settings.weight_decay else optax.identity(),
        ),
        ("rate", optax.scale_by_learning_rate(schedule)),
    )
    return chain, schedule


def _decays(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)
