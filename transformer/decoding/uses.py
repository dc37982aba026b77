"""Which commands a run of each `data.task` has."""

from transformer.config import Config
from transformer.errors import UserError

_OF_PAIRS = "translate", "score", "attention", "rank"
_COMMANDS = {
    "translation": _OF_PAIRS,
    "preferences": _OF_PAIRS,
    "text": ("generate", "score"),
    "masked": ("generate", "score"),
    "denoising": (),
}


def check_use(config: Config, command: str) -> None:
    task = config.data.task
    if command not in _COMMANDS[task]:
        cure = f"Use {', '.join(_COMMANDS[task])} or eval.py" if _COMMANDS[task] else "Use eval.py, or fine-tune it"
        if (task, command) == ("text", "translate"):
            cure = "Use generate, or show it some pairs with --examples=CORPUS"
        raise UserError(f"{command} is not for a run with data.task={task}. {cure}.")
