"""Fills in the masks of a prompt, with the likeliest token of each."""

import itertools

import jax
import numpy as np

from transformer.batch import END, Shape
from transformer.data.examples import MASK, Corruption, Examples, masked_at
from transformer.decoding.beam_search import mean_probability
from transformer.decoding.translator import Translator
from transformer.errors import UserError

_GLUE = "\ue000"  # No subword holds it. Text after it is cut as the middle of a line, with no space added.


def filled(translator: Translator, prompt: str) -> str:
    """All are predicted at once, so none sees what another became."""
    tokenizer, (first, *rest) = translator.tokenizer, prompt.split(MASK)
    if not rest:
        raise UserError(f'this model fills in masks, and the prompt has none. Write one as in "The sky is {MASK}."')
    [mask] = Corruption(translator.config.data, tokenizer).marks
    tokens, glue, *parts = tokenizer.encode_text([first, _GLUE, *(_GLUE + part for part in rest)])
    places = []
    for part in parts:
        places.append(len(tokens))
        tokens += [mask, *part[len(glue) :]]
    if len(tokens) + 2 > translator.context:
        most = translator.context - 2
        raise UserError(f"the prompt has {len(tokens):,} tokens, and this model's context holds {most:,}. Shorten it.")

    example = masked_at(np.array(tokens), np.array(places), np.full(len(places), mask))
    batch = Examples([example], Shape(1, len(example.source), len(places)), {}).batch(np.arange(1))
    members = zip(translator.models, translator.variables, strict=True)
    each = [jax.nn.log_softmax(jax.jit(model.apply)(weights, batch.source, batch.target)) for model, weights in members]
    log_probs = np.array(mean_probability(each)[0])
    log_probs[:, [END, *tokenizer.never_written()]] = -np.inf
    words = (tokenizer.decode([token]).removeprefix("##") for token in log_probs.argmax(1).tolist())
    return first + "".join(itertools.chain(*zip(words, rest, strict=True)))
