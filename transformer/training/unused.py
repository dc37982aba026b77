"""Refuses a setting that the user has changed and that cannot act. A sweep over it would compare a run with itself."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from transformer.config import SETTINGS, Config, ModelConfig
from transformer.errors import UserError
from transformer.families import model_name
from transformer.model.interface import TrainableModel, abstract_variables
from transformer.presets import is_from_a_preset
from transformer.training.custom import CustomParts
from transformer.training.optimizer import embeddings

_READ_ELSEWHERE = "model.dtype", "model.family", "model.attention_kernel"
_OF_PAIRS = "max_words", "max_ratio", "drop_repeats", "drop_untranslated", "fold_apostrophes", "row_length"
_ONLY_OF_TASKS = {
    "data.noise_share": ("masked", "denoising"),
    "data.span_length": ("denoising",),
    "train.preference_loss": ("preferences",),
    "train.preference_beta": ("preferences",),
    **{f"data.{name}": ("translation", "preferences") for name in _OF_PAIRS},
}


def check_all_act(config: Config, custom: CustomParts, model: TrainableModel, resumed: Mapping[str, Any]) -> None:
    """A default, a preset's value and a value that the run already had are no edits, so they may lie idle."""
    edits = [
        name
        for name, value in config.as_given().items()
        if name in SETTINGS and value not in (SETTINGS[name].default, resumed.get(name))
        if not is_from_a_preset(name, value)
    ]
    reasons = _overruled(config, custom) | _unread(config, model, edits)
    if "optimizer.embedding_rate" in edits and not any(jax.tree.leaves(embeddings(abstract_variables(model)))):
        reasons["optimizer.embedding_rate"] = f"no parameter of {model_name(model)} has an axis named vocab"
    for name in edits:
        if name in reasons:
            raise UserError(f"{name}={config.flat()[name]} would do nothing, because {reasons[name]}. Leave it out.")


def _overruled(config: Config, custom: CustomParts) -> dict[str, str]:
    """The settings of training that another choice puts out of use, each with the reason."""
    reasons = {}
    if config.optimizer.learning_rate:
        reasons["optimizer.rate_scale"] = "optimizer.learning_rate replaces it"
    if config.optimizer.name != "adam":
        reasons |= dict.fromkeys(("optimizer.beta1", "optimizer.beta2", "optimizer.epsilon"), "only Adam uses it")
    if custom.optimizer is not None:
        reason = "optimizer= replaces it (yours can read a setting that you declare under config.user)"
        reasons |= {name: reason for name in SETTINGS if name.startswith("optimizer.")}
    task = config.data.task
    if config.smoothing != config.train.label_smoothing:
        reasons["train.label_smoothing"] = "only the likelihood of a translation is smoothed"
    if not config.train.rl_samples:
        reasons["train.rl_likelihood"] = "train.rl_samples is 0"
    return reasons | {name: f"data.task is {task}" for name, tasks in _ONLY_OF_TASKS.items() if task not in tasks}


def _unread(config: Config, model: TrainableModel, edits: Sequence[str]) -> dict[str, str]:
    names = [name for name in edits if name.startswith("model.") and name not in _READ_ELSEWHERE]
    if config.train.init_from:  # That run has chosen the architecture.
        names = [name for name in names if not SETTINGS[name].metadata.get("architecture")]
    read = _settings_read_by(model) if names else set()
    reason = f"{model_name(model)}, with these settings, never reads it"
    return {name: reason for name in names if name.removeprefix("model.") not in read}


def _settings_read_by(model: TrainableModel) -> set[str]:
    """Traces a forward pass, so it holds for any model, and for the user's own layers too."""
    read: set[str] = set()

    class Watched(ModelConfig):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    watched = Watched(**{field.name: getattr(model.config, field.name) for field in dataclasses.fields(ModelConfig)})
    read.clear()
    abstract_variables(model.clone(config=watched))
    return read | {"d_model", "heads"} if read & {"d_k", "d_v"} else read  # A head's width follows from those.
