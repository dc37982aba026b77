"""Transformer (base model), WMT14 English to French: Table 2.

    python train.py --config=configs/wmt14_en_fr_base.py --workdir=runs/en_fr_base

Published: 38.1 BLEU on newstest2014, after 12 hours on 8 P100s. Not yet run in full with this code.
"""

from ml_collections import ConfigDict

from transformer.presets import paper_base


def get_config() -> ConfigDict:
    return paper_base("en", "fr")
