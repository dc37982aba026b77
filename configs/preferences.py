"""Tunes a run on preferences, with DPO. It takes that run's model and languages.

    python -m transformer rank --workdir=runs/multi30k --input=pairs.tsv --output=ranked.jsonl
    python train.py --config=configs/preferences.py --workdir=runs/dpo --config.train.init_from=runs/multi30k \\
        --config.data.train=ranked.jsonl

Add --config.train.preference_loss=cpo for CPO. The rate suits a small model: lower it for a large one.
"""

from ml_collections import ConfigDict

from transformer.presets import load_config


def get_config() -> ConfigDict:
    config = load_config("fine_tune")
    config.data.update(task="preferences", test="held_out:500")
    config.optimizer.learning_rate = 1e-4
    config.train.update(steps=200, eval_every=100, checkpoint_every=100, keep_best=False)
    config.decode.weights = "average"
    return config
