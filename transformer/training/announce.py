"""What a launch says of itself before it trains."""

import logging

import jax

from transformer.config import TRANSFORMERS
from transformer.data.batches import Batches
from transformer.data.run_data import RunData
from transformer.data.windows import Windows
from transformer.evaluation.pitfalls import warn_if_tokenized
from transformer.training.step import Trainer

log = logging.getLogger(__name__)


def announce(trainer: Trainer, data: RunData, batches: Batches | Windows) -> None:
    if not data.config.is_plain_text:
        _warn_if_tokenized(data)
    settings, model = trainer.config.train, trainer.model
    mesh = " x ".join(f"{size} {axis}" for axis, size in trainer.mesh.shape.items())
    log.info(f"Model: {trainer.parameters:,} parameters, a vocabulary of {model.vocab_size:,}")
    if unused := model.config.unused_settings():
        name = "a layer of experts" if model.config.family in TRANSFORMERS else model.config.family
        log.warning(f"{name} has no use for {' and '.join(unused)}.")
    log.info(
        f"Devices: {jax.device_count()} {jax.devices()[0].device_kind} as {mesh}; products in {model.config.dtype}"
    )
    shapes = " or ".join(f"{s.rows} rows of {s.source_length} + {s.target_length}" for s in batches.shapes)
    tokens = settings.steps * settings.batch_tokens
    if not data.config.corpora:
        log.info(f"Batches: {shapes}; {tokens / batches.epoch_tokens:,.1f} epochs in all")
        return
    log.info(f"Batches: {shapes}")
    for part in data.components:
        epochs = part.share * tokens / part.store.target_tokens()
        log.info(f"Corpus {part.name}: {part.share:.1%} of the target tokens; {epochs:,.1f} epochs in all")


def _warn_if_tokenized(data: RunData) -> None:
    settings = data.config.entries()
    for split, sets in data.held_out.items():
        for name, pairs in sets.items():
            if not settings[name].tokenized:
                label = f"{split} {name}".strip()
                warn_if_tokenized([target for _, target in pairs], f"the {label} references")
