"""What training minimises: section 5.4's label-smoothed loss, and whatever is added to it.

All of it is plain `jnp`: what is written here is what trains.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from transformer.batch import PAD, Batch
from transformer.config import Config
from transformer.errors import UserError
from transformer.kernels.chunks import Sums, count_chunks, sum_in_chunks
from transformer.kernels.softmax import expectation, logsumexp, pick
from transformer.model.counts import model_flops
from transformer.model.dropout import Noise
from transformer.model.interface import Readout, TrainableModel
from transformer.model.layers import product_dtype, stream_dtype
from transformer.training.sown import forward, join_names
from transformer.training.state import State

# From logits [n, v] and labels [n] to [n], in plain `jnp`. It may also have the parameters `step` and `teacher_logits`.
TokenLoss = Callable[..., Float[Array, " n"]]


def label_smoothing(logits: Float[Array, "n v"], labels: Int[Array, " n"], epsilon: float) -> Float[Array, " n"]:
    """KL(q || p), where the target q gives the label 1 - epsilon, and shares epsilon among the other tokens.

    That is the cross-entropy, -sum(q log p), less the entropy of q, which is a constant.
    """
    others = logits.shape[1] - 1
    log_z = logsumexp(logits)  # So that log p = logits - log_z.
    label_logit = pick(logits, labels)
    log_p_of_label = label_logit - log_z
    mean_log_p_of_others = (logits.sum(1) - label_logit) / others - log_z
    cross_entropy = -(1 - epsilon) * log_p_of_label - epsilon * mean_log_p_of_others
    entropy = -(1 - epsilon) * math.log(1 - epsilon) - (epsilon * math.log(epsilon / others) if epsilon else 0)
    return cross_entropy - entropy


def r_drop(logits: Float[Array, "n v"], other_logits: Float[Array, "n v"]) -> Float[Array, " n"]:
    """Liang et al. 2021: one dropout pass's share of (KL(p || q) + KL(q || p)) / 2, where q is the other pass.

    KL(p || q) is the expectation under p of log p - log q. The two softmaxes' denominators cancel between the passes.
    """
    return expectation(logits, logits - other_logits) / 2


def z_loss(logits: Float[Array, "n v"]) -> Float[Array, " n"]:
    """Chowdhery et al. 2022: the square of log Z, which keeps the softmax's denominator Z near 1."""
    return logsumexp(logits) ** 2


@dataclass(frozen=True)
class Objective:
    config: Config
    model: TrainableModel
    custom_losses: Mapping[str, TokenLoss]
    chunk_tokens: int  # How many positions have their logits at once.
    teacher: TrainableModel | None = None

    def __call__(self, params: Any, batch: Batch, step: Array, teacher_variables: Any = None) -> tuple[Array, Sums]:
        """The loss, and the further terms and metrics that are logged. All are sums over the rows' real tokens."""
        settings = self.config.train
        # For R-Drop, each row comes twice, under two dropout masks.
        passes = jnp.tile(jnp.arange(settings.passes), len(batch.rows))
        batch = jax.tree.map(lambda x: jnp.repeat(x, settings.passes, axis=0), batch)
        # Reinforcement learning weighs the very log-probabilities that its samples were drawn from.
        noise = Noise(None, step) if settings.rl_samples else Noise.of(self.config.seed, step, batch.rows, passes)
        ours = forward(self.model, {"params": params}, batch, noise)
        theirs = self.teacher and forward(self.teacher, teacher_variables, batch, Noise(None))
        dtype, rounded_to = product_dtype(self.model.config), stream_dtype(self.model.config, noise)

        def of_chunk(hidden: Array, readout: Readout, targets: tuple) -> Sums:
            labels, weights, teacher_hidden = targets
            extras = {"step": step}
            if theirs:
                extras["teacher_logits"] = theirs.readout.logits(jax.lax.collapse(teacher_hidden, 0, 2), dtype)
            logits = readout.logits(jax.lax.collapse(hidden, 0, 2), dtype, rounded_to)
            return self.token_losses(logits, labels, weights, extras)

        targets = batch.labels, batch.weights, theirs and theirs.hidden
        chunks = count_chunks(len(batch.rows), batch.labels.shape[1], self.chunk_tokens)
        loss, terms = sum_in_chunks(of_chunk, ours.hidden, ours.readout, targets, chunks)
        del terms["loss"]
        return loss + sum(ours.losses.values()), join_names(terms, ours.losses, ours.metrics)

    def second_weights(self, state: State) -> Any:
        """The last argument of a call: those of a frozen model that the loss compares with. The paper has none."""
        return state.teacher

    def flops(self, source: np.ndarray, target: np.ndarray) -> float:
        """On pairs of these lengths. A teacher has no backward pass."""
        of_teacher = model_flops(self.teacher, source, target) / 3 if self.teacher else 0
        return self.config.train.passes * (model_flops(self.model, source, target) + of_teacher)

    def token_losses(
        self, logits: Float[Array, "n v"], labels: Int[Array, "b t"], weights: Float[Array, "b t"], extras: dict
    ) -> Sums:
        """Each term, summed over the real tokens. All but the first are also logged under their names."""
        settings = self.config.train
        rows, labels = len(labels), labels.ravel()
        epsilon = self.config.smoothing  # `train.label_smoothing`, or 0 for plain text and for samples.
        terms = {"loss": weights.ravel() * label_smoothing(logits, labels, epsilon)}
        if settings.r_drop:  # Rows 2i and 2i + 1 are two passes over the same text.
            other_pass = logits.reshape(rows // 2, 2, -1, logits.shape[1])[:, ::-1].reshape(logits.shape)
            terms["loss"] += settings.r_drop * r_drop(logits, other_pass)
        if settings.z_loss:
            terms["z_loss"] = settings.z_loss * z_loss(logits)
        for name, loss in self.custom_losses.items():
            if name in terms:
                raise UserError(f"there already is a loss called {name}. Give yours another name.")
            terms[name] = _call(name, loss, logits, labels, extras)
        return {name: jnp.sum(term, where=labels != PAD) for name, term in terms.items()}


def extras_of(loss: TokenLoss) -> list[str]:
    return list(inspect.signature(loss).parameters)[2:]


def _call(name: str, loss: TokenLoss, logits: Array, labels: Array, extras: dict) -> Float[Array, " n"]:
    wanted = extras_of(loss)
    if "teacher_logits" in wanted and "teacher_logits" not in extras:
        raise UserError(f"the loss {name} takes teacher_logits. Also pass teacher=transformer.open_run(...)")
    term = loss(logits, labels, **{key: extras[key] for key in wanted if key in extras})
    if jnp.shape(term) != labels.shape:
        raise UserError(f"the loss {name} has shape {jnp.shape(term)}. Return one number for each token.")
    return term
