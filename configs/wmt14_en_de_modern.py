"""Not the paper's recipe: its base model with the methods that win in configs/europarl_recipes.py, on half its tokens.

    python train.py --config=configs/wmt14_en_de_modern.py --workdir=runs/en_de_modern

Not yet run. This model is thirty times as large as that one, and sees each pair about nine times. So its rate,
weight decay, dropout and moving average are guesses: tune them on newstest2013.
"""

from ml_collections import ConfigDict

from transformer.presets import paper_base


def get_config() -> ConfigDict:
    config = paper_base("en", "de")
    config.model.positions = "rotary"
    config.optimizer.update(muon=True, schedule="linear", warmup_steps=2000, rate_scale=1.5, weight_decay=0.1)
    config.optimizer.embedding_rate = 3.0
    # Muon costs the same for any batch, so a larger one makes it cheaper.
    config.train.update(steps=25_000, batch_tokens=50_000, moving_average=0.998, eval_every=2500, keep_checkpoints=2)
    config.decode.average = 1
    config.published.note = "That is the paper's own recipe, on twice the tokens."
    return config
