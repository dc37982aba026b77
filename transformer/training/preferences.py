"""Learning from preferences: DPO (Rafailov et al. 2023) and CPO (Xu et al. 2024).

In each row, a chosen pair is followed by its rejected one. Neither loss uses dropout, which would blur their margin.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from transformer.batch import Batch
from transformer.kernels.chunks import Sums, count_chunks
from transformer.model.counts import model_flops
from transformer.model.dropout import Noise
from transformer.model.layers import product_dtype
from transformer.model.likelihood import read_out_labels
from transformer.training.losses import Objective
from transformer.training.sown import Outputs, forward, join_names
from transformer.training.state import State


class PreferenceObjective(Objective):
    def __call__(self, params: Any, batch: Batch, step: Array, reference: Any = None) -> tuple[Array, Sums]:
        """Sums over the rows' preferences, each with the weight that its labels have."""
        settings = self.config.train
        ours = forward(self.model, {"params": params}, batch, Noise(None, step))
        chosen, rejected = self._log_probs(ours, batch)
        lengths = jnp.maximum(_totals(batch.target.real.astype(jnp.float32), batch)[0], 1)
        weights = _totals(batch.weights, batch)[0] / lengths  # 0 where a row has no further preference.

        if settings.preference_loss == "dpo":
            at_the_start = self._log_probs(forward(self.model, {"params": reference}, batch, Noise(None)), batch)
            margins = (chosen - at_the_start[0]) - (rejected - at_the_start[1])
            losses = -jax.nn.log_sigmoid(settings.preference_beta * margins)
        else:
            losses = -jax.nn.log_sigmoid(settings.preference_beta * (chosen - rejected)) - chosen / lengths

        logged = {"preference_accuracy": (weights * (chosen > rejected)).sum()}
        return (weights * losses).sum() + sum(ours.losses.values()), join_names(logged, ours.losses, ours.metrics)

    def second_weights(self, state: State) -> Any:
        return state.reference

    def flops(self, source: np.ndarray, target: np.ndarray) -> float:
        """The frozen model has no backward pass."""
        return model_flops(self.model, source, target) * (4 / 3 if self.config.has_reference else 1)

    def _log_probs(self, outputs: Outputs, batch: Batch) -> tuple[Array, Array]:
        chunks = count_chunks(len(batch.rows), batch.labels.shape[1], self.chunk_tokens)
        dtype = product_dtype(self.model.config)
        return _totals(read_out_labels(outputs.hidden, outputs.readout, batch.labels, dtype, chunks), batch)


def _totals(values: Float[Array, "b t"], batch: Batch) -> tuple[Array, Array]:
    """Over the tokens of each chosen output of a row, and of each rejected one."""
    segments = jnp.arange(1, values.shape[1] // 2 * 2 + 1)
    totals = jnp.where(batch.target.segments[:, None] == segments[:, None], values[:, None], 0).sum(-1)
    return totals[:, ::2], totals[:, 1::2]
