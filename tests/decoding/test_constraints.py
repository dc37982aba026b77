"""Forced prefixes and `decode.no_repeat_ngram`, against `transformers`."""

import published
import pytest
import toy

from transformer import Translator, UserError
from transformer.tools.huggingface.importer import import_model

TASK = "translate English to German: "
GREEDY = {"model.dtype": "float32", "decode.beam_size": 1, "decode.split_sentences": False}
LINES = [source for source, _ in toy.sentence_pairs(4, seed=5)]


def by_transformers(folder, ours, lines, prefixes):
    """Greedy search with the settings of `ours`, its length cap and its ban on an empty output."""
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(folder).eval()
    tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(folder), []
    banned = [0, *range(len(published.pieces((folder / "spiece.model").read_bytes())), model.config.vocab_size)]
    for line, prefix in zip(lines, prefixes, strict=True):
        source = tokenizer(TASK + line, return_tensors="pt").input_ids
        start = torch.tensor([[0, *tokenizer(prefix, add_special_tokens=False).input_ids]])
        limit = max(source.shape[1], start.shape[1]) + ours.config.decode.extra_length
        options = {"no_repeat_ngram_size": ours.config.decode.no_repeat_ngram, "suppress_tokens": banned}
        [tokens] = model.generate(source, decoder_input_ids=start, max_length=limit, min_length=2, **options)
        outputs.append(" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()))
    return outputs


def assert_as_in_transformers(folder, run, lines, prefixes, extra_length):
    outputs = []
    for size, forced in ((0, [""] * len(lines)), (2, [""] * len(lines)), (0, prefixes), (3, prefixes)):
        ours = Translator.load(run, GREEDY | {"decode.no_repeat_ngram": size, "decode.extra_length": extra_length})
        outputs.append(tuple(ours.translate(lines, prefixes=forced)))
        assert list(outputs[-1]) == by_transformers(folder, ours, lines, forced)
    assert len(set(outputs)) == len(outputs), "a constraint changed nothing, so this text does not test it"


@pytest.mark.full
def test_a_random_t5_writes_what_it_does_in_transformers(tmp_path):
    folder = published.t5(tmp_path / "t5")
    import_model(str(folder), tmp_path / "run", {"data.target_language": "de"})
    prefixes = [toy.sentence_pairs(1)[0][1], "", "ABCD", ""]
    assert_as_in_transformers(folder, tmp_path / "run", LINES, prefixes, extra_length=3)


@pytest.mark.full
def test_t5_small_writes_what_it_does_in_transformers(tmp_path):
    published.import_from_the_hub(tmp_path)
    [folder] = tmp_path.glob("hub/hub/*/snapshots/*")
    lines = ["The house is wonderful.", "The red car follows the red car, and the red car follows the red car.", "Hi."]
    assert_as_in_transformers(folder, tmp_path / "run", lines, ["Dieses Gebäude", "", "Guten"], extra_length=12)


def test_every_beam_starts_with_its_prefix_and_a_line_without_one_is_untouched(unbroken):
    translator, prefix = Translator.load(unbroken), toy.sentence_pairs(1)[0][1]
    forced, free = translator.n_best(LINES[:2], 4, prefixes=[prefix, ""])
    assert all(text.startswith(prefix) for text, _ in forced)
    assert free[0].text == translator.translate(LINES[1:2])[0]
    with pytest.raises(UserError, match="1 prefixes for 2 lines"):
        translator.translate(LINES[:2], prefixes=[prefix])
