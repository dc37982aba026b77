"""What a fine-tuned run takes from the run that it starts from: settings and a vocabulary."""

import dataclasses
import logging
from typing import Any

from etils import epath

from transformer.config import SETTINGS, Config, DecodeConfig, ModelConfig
from transformer.data.entries import direction_of
from transformer.data.interface import Vocabulary
from transformer.data.plain_corpora import PlainCorpora
from transformer.data.reading import READING_CODE
from transformer.data.run_data import Corpora
from transformer.errors import UserError
from transformer.runs.folder import RunFolder
from transformer.runs.manifest import saved_steps

log = logging.getLogger(__name__)

_OF_THE_VOCABULARY = "vocab_size", "vocab_sample", "vocabulary"
_BESIDE_THE_ENCODER = "model.family", "model.decoder_layers"
_LANGUAGES = "data.source_language", "data.target_language"


def with_inherited(config: Config, workdir: epath.PathLike | None = None) -> Config:
    """Applies `train.inherit`. Once the run in `workdir` has saved, it no longer needs the other one."""
    if not config.train.inherit:
        return config
    is_resuming = workdir is not None and RunFolder(workdir).exists() and saved_steps(RunFolder(workdir))
    folder = RunFolder(workdir if workdir and is_resuming else config.train.init_from)
    folder.check_exists("train.init_from")
    parent, given = folder.config(), config.as_given()
    theirs = parent.flat()
    shaping = [name for name, entry in SETTINGS.items() if entry.metadata.get("architecture")]
    changes: dict[str, Any] = {name: theirs[name] for name in shaping if given[name] == SETTINGS[name].default}
    if parent.model.family == "decoder_only" and config.model.dropout == ModelConfig.dropout:
        changes["model.dropout"] = parent.model.dropout  # LLaMA has never met any, and would be ruined by it.
    if takes_an_encoder(config, parent):
        changes = {name: value for name, value in changes.items() if name not in _BESIDE_THE_ENCODER}
    if config.data.is_plain_text and parent.data.is_plain_text and config.decode.max_length == DecodeConfig.max_length:
        changes["decode.max_length"] = parent.decode.max_length
    changes["data.vocab_size"] = theirs["data.vocab_size"]
    changes |= {name: theirs[name] for name in _LANGUAGES if not given[name]}
    child = config.override(changes)
    if child.data.prefix == "auto" and direction_of(child.data) == direction_of(parent.data) and not child.data.corpora:
        return child.override({"data.prefix": parent.data.prefix})
    return child


def takes_an_encoder(config: Config, parent: Config) -> bool:
    """Whether a Transformer starts from a run like BERT's, with a new decoder, as in Rothe et al. 2020."""
    families = parent.model.family, config.model.family
    return families == ("encoder_only", "transformer") and config.data.task != "masked"


def corpora_of(config: Config, resumed: RunFolder | None = None) -> Corpora | PlainCorpora:
    """A run's text, given what its parent has seen, or what its own first launch settled."""
    tokenizer, is_plain = _inherited_tokenizer(config, resumed), config.data.is_plain_text
    if resumed:
        before = resumed.config().data
        is_same = all(getattr(before, name) == getattr(config.data, name) for name in _OF_THE_VOCABULARY)
        vocabulary = resumed.tokenizer() if (config.data.corpora or is_plain) and is_same else None
        past = resumed.seen.for_a_resume(vocabulary)
        if is_plain:
            return PlainCorpora(config.data, tokenizer, past)
        if (code := resumed.record()["run"].get("reading_code", READING_CODE)) != READING_CODE:
            kept = Corpora(config.data, tokenizer, dataclasses.replace(past, reading_code=code))
            if kept.is_ready():
                log.info("The code that reads text has changed. This run keeps the data that it began with.")
                return kept
        return Corpora(config.data, tokenizer, past)
    if not config.train.init_from:
        return PlainCorpora(config.data) if is_plain else Corpora(config.data)
    parent = RunFolder(config.train.init_from)
    if not parent.seen.is_known() and "imported" not in parent.record()["run"]:
        log.warning(
            f"{config.train.init_from} has no record of its training text, so this run's dev and test may hold some. "
            "Launch that run's command once more to record it."
        )
    if is_plain:
        return PlainCorpora(config.data, tokenizer, parent.seen.for_a_child())
    return Corpora(config.data, tokenizer, parent.seen.for_a_child(), config.data.add_letters)


def _inherited_tokenizer(config: Config, resumed: RunFolder | None = None) -> Vocabulary | None:
    """Once a run has saved, it no longer needs the one that it started from."""
    if not config.train.init_from:
        return None
    if resumed:
        return resumed.tokenizer()
    parent = RunFolder(config.train.init_from)
    parent.check_exists("train.init_from")
    free = _BESIDE_THE_ENCODER if takes_an_encoder(config, parent.config()) else ()
    changes = config.architecture_changes(parent.config())
    if changes := {name: both for name, both in changes.items() if name not in free}:
        flags = " ".join(f"--config.{name}={there}" for name, (there, _) in changes.items())
        cure = "Leave the model's shape as it is there" if config.train.inherit else f"Add {flags}"
        raise UserError(f"train.init_from={config.train.init_from} is a model of another shape. {cure}")
    return parent.tokenizer()
