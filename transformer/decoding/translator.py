"""Text in, text out."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from transformer.config import Config
from transformer.data.tokenizer import Tokenizer
from transformer.decoding.batching import Search
from transformer.errors import UserError
from transformer.hardware import settle_dtype
from transformer.model.transformer import Transformer
from transformer.runs.folder import RunFolder
from transformer.runs.weights import load_weights
from transformer.sharding import local_mesh, replicated

log = logging.getLogger(__name__)

_ANYWHERE = {"model.attention_kernel": "plain"}  # A run that trained on a GPU must translate without one.


class Translation(NamedTuple):
    text: str
    score: float  # The log-probability over the length penalty.


class Translator:
    """A model with its weights, tokenizer and search settings, on this host's devices."""

    def __init__(self, config: Config, tokenizer: Tokenizer, params: Any, steps: Iterable[int] = ()) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.steps = list(steps)  # The checkpoints behind the weights.
        self.model = Transformer(settle_dtype(config.override(_ANYWHERE).model), len(tokenizer))
        self.mesh = local_mesh()
        self.params = jax.device_put(params, replicated(self.mesh))
        longest = config.decode.max_length
        if config.model.positions == "learned":
            longest = min(longest, config.model.max_positions)
        self.longest_sentence = longest - 1  # In subwords, without the end token.

    @classmethod
    def load(cls, workdir: epath.PathLike, overrides: Mapping[str, Any] | None = None) -> "Translator":
        """A run's averaged weights. `overrides` may set `decode.*` and `model.dtype`, as in {"decode.beam_size": 1}."""
        for name in overrides or {}:
            if not name.startswith("decode.") and name != "model.dtype":
                raise UserError(f"{name} is fixed by the run. Only decode.* and model.dtype can be changed here.")
        folder = RunFolder(workdir)
        config, tokenizer = folder.config().override({**(overrides or {}), **_ANYWHERE}), folder.tokenizer()
        return cls(config, tokenizer, *load_weights(folder, config, Transformer(config.model, len(tokenizer))))

    def translate(self, lines: Iterable[str]) -> list[str]:
        """One line for each line. A blank one stays blank."""
        return [best[0].text for best in self.n_best(lines, 1)]

    def n_best(self, lines: Iterable[str], n: int, numbers: Iterable[int] | None = None) -> list[list[Translation]]:
        """The `n` best translations of each line, best first. `numbers` names the lines in warnings."""
        if isinstance(lines, str):
            raise TypeError("Pass a list of lines, not one string.")
        if not 1 <= n <= self.config.decode.beam_size:
            raise UserError(f"n_best must be from 1 to decode.beam_size, which is {self.config.decode.beam_size}.")
        sources = self.tokenizer.encode(list(lines))
        numbered = zip(sources, range(1, len(sources) + 1) if numbers is None else numbers, strict=True)
        parts = [self._split(source, number) for source, number in numbered]
        search = Search(self.model, self.config.decode, n, tuple(self.tokenizer.never_written()), self.mesh)
        found = iter(search.run(self.params, [part for line in parts for part in line]))
        results = []
        for line in parts:
            outputs = [next(found) for _ in line]
            texts = [self.tokenizer.decode([t for part in outputs for t in part[rank].tokens]) for rank in range(n)]
            scores = [sum((part[rank].score for part in outputs), 0.0) for rank in range(n)]
            results.append(list(map(Translation, texts, scores)))
        return results

    def _split(self, source: list[int], number: int) -> list[list[int]]:
        """No part for a blank line, and several, cut between words where possible, for an over-long one."""
        longest, parts, start = self.longest_sentence, [], 0
        while len(source) - start > longest:
            cuts = range(start + longest, start + longest // 2, -1)
            end = next((cut for cut in cuts if self.tokenizer.pieces[source[cut]].startswith("▁")), cuts[0])
            parts.append(source[start:end])
            start = end
        if parts:
            log.warning(f"line {number} has {len(source):,} subwords, so it is translated in {len(parts) + 1} parts.")
        return [*parts, source[start:]] if source else []
