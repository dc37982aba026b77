"""What a run's launches tell beyond its present settings: the code that trained it, what changed, and its dev sets."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformer.config import SETTINGS, Config

Launch = dict[str, Any]
Line = dict[str, Any]  # Of `metrics.jsonl`.
# A new name of the model, or a corpus that has moved, changes nothing. `model_code` and `data_digest` tell what does.
_HARMLESS = re.compile(r"model$|data\.corpora\.[^.]+\.(dir|train|dev|test|download\w+|\w+_column|\w*tokenize[dr])$")


def code_of(launches: Sequence[Launch], has_custom_parts: bool) -> str:
    """The package's source in each launch that trained. The user's own code may lie in the commit, so that counts."""

    def version(launch: Launch) -> str:
        commit = re.sub(r"(?<=^\w{8})\w+", "", launch["commit"] or "")
        return f"{launch['code']} at commit {commit}" if has_custom_parts and commit else launch["code"]

    return " then ".join(dict.fromkeys(version(one) for one in launches if one["first_step"] and one.get("code")))


def changes_of(launches: Sequence[Launch], config: Config) -> str:
    """Those after which the weights are not what the present settings would give."""

    def matters(name: str) -> bool:
        if name == "train.steps":
            return config.optimizer.ends_with_the_run
        return not (_HARMLESS.match(name) or (name in SETTINGS and SETTINGS[name].metadata.get("free")))

    changes = []
    for number, launch in enumerate(launches):
        step = next((later["first_step"] for later in launches[number:] if later["first_step"]), None)
        when = f"before step {step:,}" if step else "in training"
        changes += [f"{name} was {before} {when}" for name, (before, _) in launch["changed"].items() if matters(name)]
    return "; ".join(changes)


class DevRecord(NamedTuple):
    metrics: list[Line]
    digest: str
    name: str


def on_one_dev_set(launches: Sequence[Launch], metrics: Sequence[Line], digest: str, name: str) -> DevRecord:
    """The set of the latest dev score, and the log without the scores of others. `digest` and `name` are today's."""

    def launch_of(line: Line) -> int:
        return max((i for i, one in enumerate(launches) if 0 < (one["first_step"] or 0) <= line["step"]), default=0)

    def digest_of(line: Line) -> str:
        return launches[launch_of(line)]["dev_digest"] or digest

    scored = [line for line in metrics if any(key.startswith("dev_") for key in line)]
    if not scored or not launches:
        return DevRecord(list(metrics), digest, name)
    its_digest, later = digest_of(scored[-1]), launches[launch_of(scored[-1]) + 1 :]
    names = [one["changed"]["data.dev"][0] for one in later if "data.dev" in one["changed"]]
    names.append(name if its_digest == digest else f"of an earlier launch (references {its_digest})")
    lines = [line if digest_of(line) == its_digest else _without_dev_scores(line) for line in metrics]
    return DevRecord(lines, its_digest, names[0])


def _without_dev_scores(line: Line) -> Line:
    return {key: value for key, value in line.items() if not key.startswith("dev_")}
