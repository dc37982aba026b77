"""Whether a run translates, or does something else with a line, such as summarising or correcting it."""

from transformer.config import Config, DataConfig
from transformer.corpora import identify
from transformer.corpora.labels import base_language
from transformer.corpora.languages import names_in
from transformer.errors import UserError

_USES = {
    "translation": ("translate", "score"),
    "preferences": ("translate", "score"),
    "text": ("generate", "score"),
    "masked": ("generate", "score"),
    "denoising": (),
}


def check_task(config: Config, use: str) -> None:
    """Whether a run of this `data.task` can `translate`, `generate` or `score`."""
    task = config.data.task
    if use not in _USES[task]:
        cure = f"Use {', '.join(_USES[task])} or eval.py" if _USES[task] else "Use eval.py, or fine-tune it"
        if (task, use) == ("text", "translate"):
            cure = "Use generate, or give translate or eval.py some pairs with --examples=CORPUS"
        raise UserError(f"this run has data.task={task}, so it cannot {use}. {cure}.")


def is_translation(task: str, data: DataConfig) -> bool:
    """`task` is the value of `decode.task`."""
    if task != "auto":
        return task == "translation"
    return _are_two_languages(data.source_language, data.target_language) and not _is_another_instruction(data.prefix)


def _are_two_languages(source: str, target: str) -> bool:
    """Most words of three letters, such as "doc", are the code of some rare language. So one must be well known."""
    well_known = names_in("en").values()
    return identify.is_translation((source, target)) and any(
        base_language(side) in well_known for side in (source, target)
    )


def _is_another_instruction(prefix: str) -> bool:
    return prefix not in ("auto", "") and not prefix.startswith(">>") and "translat" not in prefix.lower()
