"""Which steps are saved, which are kept and which are averaged."""

from collections.abc import Collection

from transformer.config import TrainConfig


def final_steps(config: TrainConfig, count: int) -> list[int]:
    """The last `count` checkpoints, counted back from the end, so that no interruption can move them."""
    return sorted(range(config.steps, 0, -config.checkpoint_every)[:count])


def saves_weights(config: TrainConfig, step: int) -> bool:
    return step in final_steps(config, config.keep_checkpoints)


def saves_state(config: TrainConfig, step: int) -> bool:
    return step == config.steps or step % (config.save_state_every or config.checkpoint_every) == 0


def steps_to_keep(config: TrainConfig, saved: Collection[int], resumable: Collection[int]) -> set[int]:
    """The final steps, the two newest to resume from, and the recent ones that a longer run would average."""
    every = config.checkpoint_every
    recent = [step for step in saved if step % every == 0 and step > max(saved) - config.keep_checkpoints * every]
    return {*final_steps(config, config.keep_checkpoints), *sorted(resumable)[-2:], *recent}
