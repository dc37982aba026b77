"""The Transformer of "Attention Is All You Need" (Vaswani et al., 2017), in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformer.config import Config, ModelConfig
    from transformer.decoding.translator import Translator
    from transformer.errors import Diverged, Preempted, UserError
    from transformer.experiment import train
    from transformer.model.transformer import Packed, Transformer
    from transformer.presets import load_config

# Loaded on first use, so that --help and scoring a file never wait for JAX.
_HOMES = {
    "Config": "config",
    "Diverged": "errors",
    "ModelConfig": "config",
    "Packed": "model.transformer",
    "Preempted": "errors",
    "Transformer": "model.transformer",
    "Translator": "decoding.translator",
    "UserError": "errors",
    "load_config": "presets",
    "train": "experiment",
}
__all__ = [
    "Config", "Diverged", "ModelConfig", "Packed", "Preempted",
    "Transformer", "Translator", "UserError", "load_config", "train",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
