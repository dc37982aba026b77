"""A profiler trace of `train.profile_steps`."""

import logging
from collections.abc import Sequence

import jax

from transformer.runs.folder import RunFolder

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, folder: RunFolder, first_and_last: Sequence[int]) -> None:
        self._path, self._is_on = folder.tensorboard, False
        self._steps = range(first_and_last[0], first_and_last[1] + 1) if first_and_last else range(0)

    def before(self, step: int, state: object) -> None:
        if step in self._steps and not self._is_on:
            jax.block_until_ready(state)
            jax.profiler.start_trace(str(self._path))
            self._is_on = True

    def after(self, step: int, state: object) -> None:
        if self._is_on and step == self._steps[-1]:
            jax.block_until_ready(state)
            self.close()

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            jax.profiler.stop_trace()
            log.info(f"The profiler's trace is in {self._path}/plugins/profile")
