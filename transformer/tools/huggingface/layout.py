"""Where each of our weights lies in another library's checkpoint, and how it is rearranged, in both directions."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict

from transformer.config import ModelConfig
from transformer.errors import UserError
from transformer.families import build_model
from transformer.model.interface import abstract_variables

_ENDINGS = {"kernel": "weight", "scale": "weight", "bias": "bias"}


class Weight(NamedTuple):
    path: str
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # Their logical names.

    @property
    def their_shape(self) -> tuple[int, ...]:
        """A kernel is a matrix of [outputs, inputs] there, and a bias is flat."""
        if self.path.endswith("kernel"):
            inputs = math.prod(self.shape[:-1]) if self.axes[-1] == "d_model" else self.shape[0]
            return math.prod(self.shape) // inputs, inputs
        if self.path == "embedding/bias":
            return 1, *self.shape
        return (math.prod(self.shape),) if self.path.endswith("bias") else self.shape


class Layout(NamedTuple):
    names: dict[str, str]  # Of each module, or of a weight that is in none. The vocabulary's matrices are not here.
    channels: list[int]  # Our channel of d_model for each of theirs.

    def name(self, weight: Weight) -> str:
        module, _, leaf = weight.path.rpartition("/")
        return self.names.get(weight.path) or f"{self.names[module]}.{_ENDINGS[leaf]}"

    def to_theirs(self, weight: Weight, array: np.ndarray) -> np.ndarray:
        array = _reordered(weight, array, self.channels)
        if weight.path.endswith("kernel"):
            return array.reshape(weight.their_shape[::-1]).T
        return array.reshape(weight.their_shape)

    def to_ours(self, weight: Weight, array: np.ndarray) -> np.ndarray:
        array = (array.T if weight.path.endswith("kernel") else array).reshape(weight.shape)
        return _reordered(weight, array, np.argsort(self.channels))


def weights_of(config: ModelConfig, vocab_size: int) -> list[Weight]:
    variables = flatten_dict(abstract_variables(build_model(config, vocab_size)), sep="/")
    return [  # Only a norm's weights have no named axes.
        Weight(path, nn.unbox(leaf).shape, getattr(leaf, "names", ("d_model",))) for path, leaf in variables.items()
    ]


def layer_names(config: ModelConfig, stack: str, prefix: str, modules: Mapping[str, str]) -> dict[str, str]:
    layers = range(getattr(config, f"{stack}_layers"))
    return {f"{stack}_{i}/{ours}": f"{prefix}.{i}.{theirs}" for i in layers for ours, theirs in modules.items()}


def require(document: Mapping[str, Any], **usual: Any) -> None:
    """For keys whose other values we do not compute. Each defaults to its `usual` value."""
    for key, value in usual.items():
        if document.get(key, value) != value:
            raise UserError(f"its {key} is {document[key]}. Import a model that has {value} there.")


def unscaled(document: Mapping[str, Any], d_model: int) -> tuple[float, float]:
    """The `scales` of a kind whose matrices we keep as they are."""
    return 1.0, 1.0


def choice(document: Mapping[str, Any], key: str, default: str, ours: Mapping[str, str]) -> str:
    if (theirs := str(document.get(key, default))) not in ours:
        raise UserError(f"its {key} is {theirs or 'empty'}. Import a model that has one of: {', '.join(ours)}.")
    return ours[theirs]


def _reordered(weight: Weight, array: np.ndarray, channels: Any) -> np.ndarray:
    return np.take(array, channels, weight.axes.index("d_model")) if "d_model" in weight.axes else array
