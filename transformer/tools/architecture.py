"""The models that no format can hold: the user's own code, an edited package, the other families, and experts."""

import jax

from transformer.errors import UserError
from transformer.families import build_model
from transformer.model.interface import SequenceModel
from transformer.runs import probe
from transformer.runs.folder import RunFolder
from transformer.runs.manifest import read_manifest
from transformer.runs.weights import load_model
from transformer.tools.plain_model import plain_log_probs


def check_built_in(model: SequenceModel, format_name: str, family: str = "transformer") -> None:
    config = model.config
    if config.family != family or config.experts:
        setting = f"experts={config.experts}" if config.family == family else f"family={config.family}"
        raise UserError(
            f"{format_name} cannot hold model.{setting}. Export a Transformer, or with --format=huggingface a "
            "decoder alone, without experts."
        )
    if model != build_model(model.config, model.vocab_size):
        raise UserError(
            f"{format_name} cannot hold a model or a layer of your own. Export a run of the built-in model."
        )


def check_unedited(run: RunFolder, step: int, format_name: str) -> None:
    """In a fork, the built-in model itself may be another. The checkpoint's probe tells."""
    if (saved := read_manifest(run, step).probe) is None:
        return
    model, params, _ = load_model(run, run.config(), step=step)
    if not probe.agrees(saved, plain_log_probs(model.config, jax.device_get(params), probe.probe_batch(model))):
        raise UserError(
            f"{format_name} cannot hold this model: transformer/model has been edited, and that format runs the "
            "unedited layers. Use the run through this code."
        )
