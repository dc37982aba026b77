"""The paper's recipe against a newer one with half its FLOPs, each in one pass over a part of Europarl.

    python train.py --config=configs/europarl_recipes.py:paper --workdir=runs/paper --config.data.dir=FOLDER

The variants are `paper` and `modern`. docs/results.md has the files that the folder needs, and the scores.
"""

from ml_collections import ConfigDict

from transformer.config import default_config
from transformer.errors import UserError


def get_config(recipe: str = "modern") -> ConfigDict:
    config = default_config()
    config.data.update(train="europarl-2009-2010", target_language="fr", vocab_size=4000)
    config.data.test = "newstest2013"  # WMT14's dev set. Here it is scored once, after the paper's averaging.
    config.model.update(encoder_layers=3, decoder_layers=3, d_model=128, d_ff=512, heads=4)
    config.train.batch_tokens = 2500
    config.decode.beam_size = 1
    if recipe == "paper":
        config.optimizer.update(warmup_steps=300, learning_rate=0.003)
        config.train.update(steps=1200, checkpoint_every=18)  # As in the paper, the average spans the last 6%.
    elif recipe == "modern":
        config.model.update(positions="rotary", dropout=0.0)
        config.optimizer.update(muon=True, schedule="linear", warmup_steps=100, weight_decay=0.3)
        config.optimizer.update(learning_rate=0.005, embedding_rate=3.0)
        config.train.steps = 515
        config.decode.average = 1
    else:
        raise UserError(f"there is no recipe called {recipe}. Choose paper or modern.")
    return config
