"""A language model translates after a few example pairs in its prompt, as GPT-3 did (Brown et al. 2020)."""

import dataclasses
import itertools
import zlib
from collections.abc import Sequence

from transformer.batch import END
from transformer.corpora.corpus import Corpus, prefer_working_folder
from transformer.corpora.languages import in_english
from transformer.corpora.text import Pair, fold_whitespace
from transformer.decoding.queries import Query
from transformer.decoding.translator import Translator
from transformer.errors import UserError


class FewShotTranslator(Translator):
    """Each source gets a prompt of its own, and its translation ends with the line."""

    def __init__(self, language_model: Translator, examples: Sequence[Pair]) -> None:
        config = language_model.config
        if config.data.task != "text":
            raise UserError(f"examples are for a run with data.task=text, and this has {config.data.task}. Omit them.")
        window = min(config.data.max_length, config.model.most_positions - 2)  # A pair must leave room for tags.
        config = config.override({"data.task": "translation", "data.max_length": window})
        parts = language_model.tokenizer, language_model.models, language_model.variables, language_model.steps
        super().__init__(config, *parts)
        self.examples = examples
        tokens = range(END + 1, len(self.tokenizer))
        self.endings = END, *(token for token in tokens if "\n" in self.tokenizer.decode_text([token]))
        self.query([])  # Refuses at once examples that leave no room.

    def prompt(self, source: str) -> str:
        first, second = map(in_english, (self.entry.data.source_language, self.entry.data.target_language))
        shown = (f"{first}: {fold_whitespace(s)}\n{second}: {fold_whitespace(t)}\n\n" for s, t in self.examples)
        return f"{''.join(shown)}{first}: {source}\n{second}:"

    def query(self, source: Sequence[int], prefix: Sequence[int] = ()) -> Query:
        [prompt] = self.tokenizer.encode_text([self.prompt(self.tokenizer.decode(source))])
        if (room := self.context - len(prompt)) < 1:
            raise UserError(
                f"a prompt with {len(self.examples):,} examples has {len(prompt):,} tokens, and this model's context "
                f"holds {self.context:,}. Lower --shots, or shorten the longest line."
            )
        limit = max(len(source), len(prefix)) + self.config.decode.extra_length
        return Query(prompt[:-1], min(limit, room), prefix, start=prompt[-1])

    def weights_crc(self, crc: int) -> int:
        return super().weights_crc(zlib.crc32(self.prompt("").encode(), crc))


def with_examples(language_model: Translator, corpus: str | None, shots: int) -> Translator:
    """The first pairs of `corpus` stand in each prompt."""
    data = dataclasses.replace(language_model.entries[0].data, task="translation")
    pairs = Corpus(corpus, prefer_working_folder(corpus, data)).pairs() if corpus else iter(())
    examples = list(itertools.islice((pair for pair in pairs if all(map(str.strip, pair))), shots))
    if len(examples) < shots:
        raise UserError(f"--shots={shots} needs that many pairs, and --examples has {len(examples)}. Lower it.")
    return FewShotTranslator(language_model, examples)
