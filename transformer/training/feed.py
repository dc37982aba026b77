"""Puts each step's batch on the devices ahead of time. A host builds only its own rows."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from transformer.batch import Batch, Shape
from transformer.data.transforms import ContentOf
from transformer.training.state import State
from transformer.training.step import Trainer

STEPS_AHEAD = 4


class StepInput(NamedTuple):
    batch: Batch
    shape: Shape
    tokens: int  # Real target tokens, on all hosts.
    flops: float
    corpus_tokens: dict[str, int]  # With `data.corpora`, each entry's part of `tokens`.
    metrics: dict[str, float]  # Means that the host has worked out, for the log.


Feed = Callable[[int, State], StepInput]  # From a step, and the state before it.


@contextlib.contextmanager
def prefetched(content_of: ContentOf, trainer: Trainer) -> Iterator[Feed]:
    """For batches that do not depend on the weights."""
    layout = trainer.layout
    pending: dict[int, Future[StepInput]] = {}

    def build(step: int) -> StepInput:
        content = content_of(step)
        source, target = content.lengths().T
        batch = layout.to_devices(content.batch(layout.my_rows(content.shape)), content.shape)
        return StepInput(
            batch, content.shape, int(target.sum()), trainer.flops(source, target), content.corpus_tokens, {}
        )

    def feed(step: int, _: State) -> StepInput:
        for ahead in range(step, min(step + STEPS_AHEAD, trainer.config.train.steps) + 1):
            if ahead not in pending:
                pending[ahead] = thread.submit(build, ahead)
        return pending.pop(step).result()

    with ThreadPoolExecutor(1) as thread:
        yield feed
