"""Transformer (big), WMT14 English to German: Table 2.

    python train.py --config=configs/wmt14_en_de_big.py --workdir=runs/en_de_big

Published: 28.4 BLEU on newstest2014, after 3.5 days on 8 P100s. Not yet run in full with this code.
"""

from ml_collections import ConfigDict

from transformer.presets import paper_big


def get_config() -> ConfigDict:
    return paper_big("en", "de")
