"""Runs the model's search over many sentences, with few compiled shapes and little wasted work.

A fixed number of rows search at once, and a row that finishes takes the next sentence. Sentences
start in the smallest size that holds their source. The rare output that outgrows its size starts
again in the next, so no size has to allow for the whole length cap.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Int

from transformer.config import DecodeConfig
from transformer.data.tokenizer import END, PAD
from transformer.decoding.search import Beams, extend
from transformer.model.cache import Cache
from transformer.model.transformer import Transformer
from transformer.sharding import by_rows

SMALLEST_LENGTH = 32
REFILLS = 8  # Rows take new sentences in this many groups, so that the encoder gets several at once.


class Found(NamedTuple):
    tokens: list[int]
    score: float


@dataclass(frozen=True)
class Search:
    """All that a compiled search depends on. Equal ones share their compilations."""

    model: Transformer
    config: DecodeConfig
    n_best: int
    never_written: tuple[int, ...]
    mesh: Mesh

    def run(self, params: Any, sources: Sequence[Sequence[int]]) -> list[list[Found]]:
        """The best outputs for each source, which comes without its end token."""
        results: dict[int, list[Found]] = {}
        length = SMALLEST_LENGTH
        while len(results) < len(sources):
            waiting = {i: s for i, s in enumerate(sources) if i not in results and len(s) < _source_length(length)}
            if waiting:
                results |= self._run_size(params, waiting, length)
            length *= 2
        return [results[index] for index in range(len(sources))]

    def _limit(self, source: Sequence[int]) -> int:
        model, limit = self.model.config, len(source) + self.config.extra_length
        return min(limit, model.max_positions) if model.positions == "learned" else limit

    def _rows(self, sentences: int, length: int) -> int:
        usual = self.config.batch_size or (64 if self.mesh.devices.flat[0].platform == "cpu" else 512)
        rows = max(1, usual * SMALLEST_LENGTH // length * 4 // max(4, self.config.beam_size))
        # A second, smaller shape keeps a handful of sentences from paying for a full batch.
        return self.mesh.size * (rows if 2 * sentences > rows * self.mesh.size else max(1, rows // REFILLS))

    def _run_size(self, params: Any, waiting: dict[int, Sequence[int]], length: int) -> dict[int, list[Found]]:
        rows = self._rows(len(waiting), length)
        group = self.mesh.size * max(1, rows // self.mesh.size // REFILLS)
        queue = sorted(waiting, key=lambda index: len(waiting[index]))  # Popped longest first, for a short tail.
        occupants: dict[int, int] = {}
        results, state = {}, _empty(self, params, rows, length)
        while queue or occupants:
            while queue and len(free := [row for row in range(rows) if row not in occupants]) >= group:
                places, limits = np.full(group, rows, np.int32), np.zeros(group, np.int32)
                tokens = np.full((group, _source_length(length)), PAD, np.int32)
                for number, row in enumerate(free[: min(group, len(queue))]):
                    occupants[row] = queue.pop()
                    source = waiting[occupants[row]]
                    tokens[number, : len(source) + 1] = *source, END
                    places[number], limits[number] = row, self._limit(source)
                state = _admit(self, params, state, places, tokens, limits)
            state, active = _advance(self, params, state, rows - group if queue else 0)
            beams = state[0]
            active, done, outputs, scores = jax.device_get(
                (active, beams.done, beams.finished_tokens, beams.finished_scores)
            )
            for row in [row for row in occupants if not active[row]]:
                index = occupants.pop(row)
                if done[row]:
                    results[index] = [
                        Found(output[output > END].tolist(), float(score))
                        for output, score in zip(outputs[row], scores[row], strict=True)
                    ]
            del beams, done, outputs, scores  # On a CPU these are views, which would stop the state's donation.
        return results

    def start(
        self, params: Any, tokens: Int[Array, "b s"], limits: Int[Array, " b"], length: int
    ) -> tuple[Beams, Cache]:
        beam_size = self.config.beam_size
        cache: Any = self.model.apply({"params": params}, tokens, beam_size, length, method="start_decoding")
        return self.spread((Beams.start(limits, beam_size, self.n_best, length), cache))

    def step(self, params: Any, beams: Beams, cache: Cache) -> tuple[Beams, Cache]:
        inputs = cache, beams.last_tokens(), beams.position, beams.lineage
        logits, cache = self.model.apply({"params": params}, *inputs, method="decode_step")  # type: ignore[assignment]
        vocabulary = np.arange(self.model.vocab_size)
        # A source that is not blank gets at least one token.
        banned = np.isin(vocabulary, self.never_written) | ((vocabulary == END) & (beams.position == 0)[:, None, None])
        log_probs = jnp.where(banned, -jnp.inf, jax.nn.log_softmax(logits))
        return extend(beams, log_probs, self.config.length_penalty), cache

    def spread(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, by_rows(self.mesh))


def _source_length(length: int) -> int:
    """Translations run longer than their sources, and a search goes on a little past its best one."""
    return length * 3 // 4


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _empty(search: Search, params: Any, rows: int, length: int) -> tuple[Beams, Cache]:
    tokens, limits = jnp.zeros((rows, _source_length(length)), jnp.int32), jnp.zeros(rows, jnp.int32)
    beams, cache = search.start(params, tokens, limits, length)
    return search.spread((beams, jax.tree.map(jnp.zeros_like, cache)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _admit(
    search: Search, params: Any, state: tuple[Beams, Cache], places: Array, tokens: Array, limits: Array
) -> tuple[Beams, Cache]:
    """Starts new sentences in the given rows. A row's old keys can stay, since no new beam sees them."""
    beams, cache = state
    new_beams, new_cache = search.start(params, search.spread(tokens), limits, beams.tokens.shape[-1])
    beams, source, source_mask = jax.tree.map(
        lambda old, new: old.at[places].set(new, mode="drop"),
        (beams, cache.source, cache.source_mask),
        (new_beams, new_cache.source, new_cache.source_mask),
    )
    return search.spread((beams, Cache(source, source_mask, cache.past)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=2)
def _advance(search: Search, params: Any, state: tuple[Beams, Cache], until: int) -> tuple[tuple[Beams, Cache], Array]:
    """Searches until no more than `until` rows are active, and says which those are."""
    state = jax.lax.while_loop(
        lambda state: state[0].active().sum() > until, lambda state: search.step(params, *state), state
    )
    return search.spread(state), state[0].active()
