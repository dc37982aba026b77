"""Pretrains the model of configs/multi30k_few_pairs.py on plain text in both its languages, as BERT or as T5.

    python train.py --config=configs/multi30k_pretraining.py:denoising --workdir=runs/pretrained \\
        --config.data.train=mono.en+mono.de
    python train.py --config=multi30k_few_pairs --workdir=runs/few --config.data.train=pairs \\
        --config.train.init_from=runs/pretrained

The other variant is `masked`. docs/pretraining.md gives their scores.
"""

from ml_collections import ConfigDict

from transformer.errors import UserError
from transformer.presets import load_config

# Each task's family, and the steps that cost it 3.6e13 FLOPs.
TASKS = {"masked": ("encoder_only", 1940), "denoising": ("transformer", 1360)}


def get_config(task: str = "") -> ConfigDict:
    if task not in TASKS:
        raise UserError("name a task, as in multi30k_pretraining.py:masked or multi30k_pretraining.py:denoising")
    config = load_config("multi30k_few_pairs")
    config.data.update(task=task, train="", dev="held_out:500", test="", max_length=32)
    config.model.family, config.train.steps = TASKS[task]
    config.model.dropout = 0.0
    config.train.batch_tokens = 4000
    return config
