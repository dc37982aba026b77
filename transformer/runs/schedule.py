"""Which steps are saved, which are kept and which are averaged."""

from collections.abc import Collection, Mapping

from transformer.config import TrainConfig


def final_steps(config: TrainConfig, count: int) -> list[int]:
    """The last `count` checkpoints, counted back from the end, so that no interruption can move them."""
    return sorted(range(config.steps, 0, -config.checkpoint_every)[:count])


def steps_before_a_stop(config: TrainConfig, stop: int, count: int) -> list[int]:
    """The same for a run that stopped early. Nobody knew where it would, so these count from the start."""
    return [*range(config.checkpoint_every, stop, config.checkpoint_every), stop][-count:]


def saves_weights(config: TrainConfig, step: int) -> bool:
    may_stop_early = config.patience > 0 and step % config.checkpoint_every == 0
    return may_stop_early or step in final_steps(config, config.keep_checkpoints)


def saves_state(config: TrainConfig, step: int) -> bool:
    is_compared = config.tracks_best and step % config.eval_every == 0  # No kill may lose the best, or the patience.
    return is_compared or step == config.steps or step % (config.save_state_every or config.checkpoint_every) == 0


def steps_to_keep(config: TrainConfig, saved: Collection[int], resumable: Mapping[int, int]) -> set[int]:
    """The final steps, the recent ones that a longer run would average, and the two newest to resume from.

    `resumable` gives each such step the best step until then, which a resume from there needs too.
    """
    every, newest = config.checkpoint_every, sorted(resumable)[-2:]
    recent = [step for step in saved if step % every == 0 and step > max(saved) - config.keep_checkpoints * every]
    return {*final_steps(config, config.keep_checkpoints), *recent, *newest, *(resumable[step] for step in newest)}
