import numpy as np
import pytest
import toy

from transformer import Config, Translator, UserError
from transformer.evaluation.held_out import likelihoods
from transformer.export.ctranslate2 import export

ctranslate2 = pytest.importorskip("ctranslate2")
PAIRS = toy.sentence_pairs(8, seed=5)


def random_translator(unbroken, **changes):
    tokenizer = Translator.load(unbroken).tokenizer
    model, params = toy.model_and_params(len(tokenizer), **changes)
    return Translator(Config(model=model.config), tokenizer, params)


@pytest.mark.parametrize("changes", [{}, {"pre_norm": True, "positions": "learned", "tie_embeddings": False}])
def test_ctranslate2_gives_our_log_probabilities(unbroken, tmp_path, changes):
    ours = random_translator(unbroken, **changes)
    export(ours, tmp_path)
    sides = (
        [[ours.tokenizer.pieces[t] for t in line] for line in ours.tokenizer.encode(side)]
        for side in zip(*PAIRS, strict=True)
    )
    theirs = [sum(result.log_probs) for result in ctranslate2.Translator(str(tmp_path)).score_batch(*sides)]
    np.testing.assert_allclose(theirs, [result.log_prob for result in likelihoods(ours, PAIRS)], rtol=1e-5)


def test_export_refuses_what_it_cannot_hold_or_would_overwrite(cli, unbroken, tmp_path):
    with pytest.raises(UserError, match=r"model\.d_k=4"):
        export(random_translator(unbroken, d_k=4), tmp_path)
    flags = "export", f"--workdir={unbroken}", "--format=ctranslate2", f"--output={tmp_path}"
    assert cli(*flags).code == 0
    assert "not an empty folder" in cli(*flags).error()
