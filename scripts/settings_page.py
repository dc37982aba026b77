"""Writes docs/settings.md from transformer/config.py: python -m scripts.settings_page"""

import itertools
from pathlib import Path

from transformer.config import SETTINGS

PAGE = Path(__file__).parents[1] / "docs/settings.md"
INTRODUCTION = """# Settings

A config file sets these, and a flag overrides it: `--config.train.steps=2000`. Write a tuple as `3,4`.
The defaults are the paper's base model. A resume may change the settings marked *free*; see [runs](runs.md#resuming).

`python -m scripts.settings_page` writes this page from `transformer/config.py`.
"""


def page() -> str:
    lines = [INTRODUCTION]
    for group, names in itertools.groupby(SETTINGS, lambda name: name.partition(".")[0]):
        lines += [f"## {group}", "", "| Setting | Default | Meaning | Resume |", "|---|---|---|---|"]
        for name in names:
            rules = SETTINGS[name].metadata
            meaning = rules["meaning"]
            if "choices" in rules:
                meaning += f" One of {', '.join(f'`{choice}`' for choice in rules['choices'])}."
            if "below" in rules and rules["below"] > 10:
                meaning += f" At most {rules['below'] - 1:,}."
            lines.append(f"| `{name}` | `{SETTINGS[name].default!r}` | {meaning} | {'free' * ('free' in rules)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
