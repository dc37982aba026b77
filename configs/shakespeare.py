"""A small GPT that learns Shakespeare, character by character: the CPU recipe of nanoGPT (Karpathy 2023).

    python train.py --config=configs/shakespeare.py --workdir=runs/shakespeare

It downloads input.txt unless `data.dir` has it, and ends by printing a sample. docs/decoders.md gives its loss.
"""

from ml_collections import ConfigDict

from transformer.config import default_config

COMMIT = "6f9487a6fe5b420b7ca9afb0d7c078e37c1d1b4e"
URL = f"https://raw.githubusercontent.com/karpathy/char-rnn/{COMMIT}/data/tinyshakespeare"
SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(task="text", train="input.txt", dev="held_out:10%", max_length=64)
    config.data.update(vocabulary="characters", vocab_size=512, download_url=URL, downloads=(f"input.txt:{SHA256}",))
    config.model.update(family="decoder_only", decoder_layers=4, d_model=128, d_ff=512, heads=4, dropout=0.0)
    config.model.update(pre_norm=True, biases=False, norm_bias=False, norm_epsilon=1e-5, feed_forward="gelu")
    config.model.update(positions="learned", max_positions=64, scale_embeddings=False)
    config.optimizer.update(schedule="cosine", learning_rate=1e-3, warmup_steps=100)
    config.optimizer.update(beta2=0.99, epsilon=1e-8, weight_decay=0.1, clip_norm=1.0)
    config.train.update(steps=2000, batch_tokens=12 * 64, init_deviation=0.02, eval_every=500, checkpoint_every=500)
    config.decode.update(average=1, method="sample")
    return config
