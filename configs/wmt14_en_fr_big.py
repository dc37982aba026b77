"""Transformer (big), WMT14 English to French: Table 2.

    python train.py --config=configs/wmt14_en_fr_big.py --workdir=runs/en_fr_big

Published: 41.8 BLEU on newstest2014, after 3.5 days on 8 P100s. Not yet run in full with this code.
`wmt14_en_fr_big.py:t2t` is the larger model that the authors' code has under this name.
"""

from ml_collections import ConfigDict

from transformer.errors import UserError
from transformer.presets import paper_big


def get_config(variant: str = "") -> ConfigDict:
    config = paper_big("en", "fr")
    if variant == "t2t":
        config.model.update(d_ff=8192, tie_embeddings=False)
    elif variant:
        raise UserError(f"wmt14_en_fr_big has no variant {variant}. Use t2t, or none.")
    return config
