"""The quickest recipe that we have found for Multi30k, English to German: real text in minutes, on a laptop.

    python train.py --config=configs/multi30k_fast.py --workdir=runs/multi30k_fast

docs/results.md gives the time and the score to expect. configs/multi30k.py is closer to the paper's architecture.
This recipe suits short sentences: for another corpus, raise `data.max_length` and set `data.row_length` to 0.

Files that `data.dir` lacks are downloaded. The corpus (Elliott et al. 2016 and 2017) is for
non-commercial research and education.
"""

from ml_collections import ConfigDict

from transformer.presets import multi30k


def get_config() -> ConfigDict:
    config = multi30k()
    config.data.update(vocab_size=6000, max_length=48, row_length=48)  # One shape of batch, so one step to compile.
    config.model.update(encoder_layers=3, decoder_layers=2, d_model=128, d_ff=384, heads=4, positions="rotary")
    config.model.dropout = 0.03  # Each pair is seen only five times.
    config.optimizer.update(muon=True, schedule="linear", warmup_steps=100, weight_decay=0.3)
    config.optimizer.update(learning_rate=0.0045, embedding_rate=3.0)
    config.train.update(steps=1280, batch_tokens=1900, label_smoothing=0.15)
    config.train.update(eval_every=1280, checkpoint_every=320, keep_checkpoints=2)
    config.decode.update(average=1, length_penalty=1.2, length_offset=0, stop="first_finished")
    return config
