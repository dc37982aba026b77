"""The weights that a run is used with: the mean of its last checkpoints (section 6.1)."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from transformer.config import Config, MeshConfig
from transformer.errors import UserError
from transformer.model.transformer import Transformer, abstract_variables
from transformer.runs.checkpoints import Damaged, restore, saved_steps
from transformer.runs.folder import RunFolder
from transformer.runs.schedule import final_steps
from transformer.sharding import make_mesh, replicated

log = logging.getLogger(__name__)


def average(trees: Iterable[Any]) -> Any:
    """The mean, summed in float64 on the host, of trees that arrive one at a time."""
    total, count = None, 0
    for tree in trees:
        wide = jax.tree.map(lambda array: np.asarray(array, np.float64), tree)
        total, count = wide if total is None else jax.tree.map(np.add, total, wide), count + 1
    return jax.tree.map(lambda array: (array / count).astype(np.float32), total)


def load_weights(folder: RunFolder, config: Config, model: Transformer) -> tuple[Any, list[int]]:
    """The averaged weights and their steps. An unfinished run gives its newest checkpoint alone."""
    everywhere = replicated(make_mesh(MeshConfig()))
    shapes = nn.unbox(abstract_variables(model))
    wanted = {"params": jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), shapes)}
    saved, used = saved_steps(folder), []
    is_finished = config.train.steps in saved
    planned = final_steps(config.train, config.decode.average)

    def whole_checkpoints() -> Iterator[Any]:
        for step in [step for step in planned if step in saved] if is_finished else reversed(saved):
            try:
                yield restore(folder, step, wanted)["params"]
            except Damaged as reason:
                log.warning(f"checkpoint {folder.checkpoints / str(step)} is damaged, so it is not used: {reason}.")
                continue
            used.append(step)
            if not is_finished:
                return

    params = average(whole_checkpoints())
    if not used:
        raise UserError(f"{folder.path} has no whole checkpoint to use. Launch its training again.")
    if not is_finished:
        log.warning(f"this run has not reached step {config.train.steps:,}: using step {used[0]:,} alone.")
    elif len(used) < config.decode.average:
        log.warning(f"decode.average={config.decode.average}, but only {len(used)} such checkpoint(s) are there.")
    log.info(f"Weights: the mean of step(s) {', '.join(map(str, used))}")
    return params, used
