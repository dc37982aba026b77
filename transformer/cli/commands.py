"""One function for each command. Each imports what it needs, so that the light ones start at once."""

import contextlib
import itertools
import json
import logging
import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from transformer.config import Config, flatten
from transformer.errors import NotPrepared, UserError

if TYPE_CHECKING:
    from transformer.data.text import Pair
    from transformer.decoding.translator import Translator

log = logging.getLogger(__name__)

LINES_AT_ONCE = 4000


def run_train(flags: Namespace) -> None:
    config = _config(flags)
    from transformer import hardware
    from transformer.cluster import join_cluster

    hardware.tune_process(config.data.cache_dir)
    if config.train.deterministic:
        hardware.use_deterministic_kernels()
    join_cluster(flags.coordinator, flags.processes, flags.process_id)
    from transformer import experiment
    from transformer.evaluation.summary import summarize
    from transformer.sharding import is_first_host

    if not is_first_host():
        logging.getLogger("transformer").setLevel(logging.WARNING)
    try:
        results = experiment.train(
            config, flags.workdir, allow_changes=flags.allow_changes, prepare_here=flags.prepare_here
        )
    except NotPrepared:
        data = [f"--config.{name}={value}" for name, value in flags.overrides.items() if name.startswith("data.")]
        raise NotPrepared(
            shlex.join(["python", "-m", "transformer", "prepare", f"--config={flags.config}", *data])
        ) from None
    if results and is_first_host():
        for sample in results["samples"]:
            print(*(f"{name:<10} {sample[name]}" for name in ("source", "output", "reference")), "", sep="\n")
        print(summarize(results))


def run_prepare(flags: Namespace) -> None:
    from transformer.data.corpus import read_held_out
    from transformer.data.prepare import DataCache

    data = _config(flags).data
    cache = DataCache(data)
    for name in (data.dev, data.test):
        read_held_out(name, data)
    cache.load()
    print(cache.folder)


def run_plan(flags: Namespace) -> None:
    config = _config(flags)
    # Planning uses no device of this machine, and libtpu must not look for a metadata server.
    os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    from transformer import plan

    figures = plan.plan(config, flags.topology)
    print(json.dumps(figures) if flags.json else plan.describe(figures))


def run_eval(flags: Namespace) -> None:
    from transformer.data.text import align, read_lines
    from transformer.evaluation import scores
    from transformer.evaluation.summary import summarize

    files = flags.hypothesis, flags.reference, flags.language
    if flags.workdir and not any(files):
        from transformer import experiment
        from transformer.runs.folder import RunFolder

        pairs, translator = _test_set(flags), _translator(flags.workdir, flags.overrides)
        outputs, results = experiment.evaluate(translator, RunFolder(flags.workdir), pairs)
        references, language = [target for _, target in pairs], translator.config.data.target_language
    elif all(files) and not (flags.workdir or flags.test or flags.overrides):
        lines = list(align(read_lines(flags.hypothesis), read_lines(flags.reference), *files[:2]))
        outputs, references, language = [line[0] for line in lines], [line[1] for line in lines], flags.language
        if not any(map(str.strip, references)):
            raise UserError(f"{flags.reference} has no sentences. Check --reference.")
        results = scores.score(outputs, references, language)
    else:
        raise UserError("give either --workdir, or --hypothesis, --reference and --language. See --help.")
    if flags.baseline:
        from etils import epath

        if not epath.Path(flags.baseline).is_dir():
            baseline = [
                line for line, _ in align(read_lines(flags.baseline), references, flags.baseline, "the test set")
            ]
            baseline += [""] * (len(references) - len(baseline))  # Blank last lines may have been left out.
        elif flags.workdir:
            baseline = _translator(flags.baseline, flags.overrides).translate(source for source, _ in pairs)
        else:
            raise UserError("a run as --baseline needs sources to translate. Give --workdir, or a file of its output.")
        results |= scores.paired_test(outputs, baseline, references, language)
    print(json.dumps(results) if flags.json else summarize(results))


def run_translate(flags: Namespace) -> None:
    from transformer.data.text import read_lines, split_lines

    lines = read_lines(flags.input) if flags.input else split_lines(sys.stdin.buffer, "standard input")
    at_once = 1 if not flags.input and sys.stdin.isatty() else LINES_AT_ONCE
    translator, done = _translator(flags.workdir, flags.overrides), 0
    with _output(flags.output) as output:
        while chunk := list(itertools.islice(lines, at_once)):
            numbers, done = range(done + 1, done + len(chunk) + 1), done + len(chunk)
            found = translator.n_best(chunk, 1 if flags.n_best is None else flags.n_best, numbers)
            for number, best in zip(numbers, found, strict=True):
                for text, score in best:
                    print(f"{number}\t{score:.4f}\t{text}" if flags.n_best else text, file=output)
            output.flush()


def run_score(flags: Namespace) -> None:
    from transformer.evaluation import held_out

    pairs = _test_set(flags)
    results = held_out.likelihoods(_translator(flags.workdir, flags.overrides), pairs)
    for result in results:
        print(f"{result.log_prob:.4f}\t{result.tokens}")
    log.info(f"perplexity per subword: {held_out.perplexity(results):.3f}")


def run_export(flags: Namespace) -> None:
    from transformer.export.ctranslate2 import export

    export(_translator(flags.workdir, flags.overrides), _local_path(flags.output))
    print(flags.output)


def _config(flags: Namespace) -> Config:
    from transformer.presets import load_config

    return Config.from_dict(flatten(load_config(flags.config)) | flags.overrides)


def _translator(workdir: str, overrides: dict[str, Any]) -> "Translator":
    from transformer import hardware
    from transformer.decoding.translator import Translator

    hardware.tune_process()
    hardware.announce_cpu_fallback()
    return Translator.load(workdir, overrides)


def _test_set(flags: Namespace) -> "list[Pair]":
    """`--test`, looked up here first and then in the run's `data.dir`; or the run's own test set."""
    from transformer.data.corpus import read_held_out
    from transformer.runs.folder import RunFolder

    folder = RunFolder(flags.workdir)
    data = folder.config().data
    pairs = read_held_out(flags.test, data, here_first=True) if flags.test else folder.held_out("test")
    if not pairs:
        raise UserError(f"{flags.workdir} has no test set. Name one with --test=CORPUS")
    return pairs


def _local_path(name: str) -> Path:
    if "://" in name:
        raise UserError(f"--output={name} is not a local path. Write it locally, then copy it.")
    return Path(name).expanduser()


@contextlib.contextmanager
def _output(name: str | None) -> Iterator[TextIO]:
    """A file takes the place of an old one only once it is whole, so it may even be the input."""
    if name is None:
        yield sys.stdout
        return
    from xopen import xopen

    path = _local_path(name)
    is_special = path.parts[:2] in (("/", "dev"), ("/", "proc")) or (path.exists() and not path.is_file())
    path = path if is_special else path.resolve()
    draft = path if is_special else path.with_name(f".{os.getpid()}.{path.name}")
    if not path.parent.is_dir():
        raise UserError(f"the folder {path.parent} does not exist. Create it, or change --output.")
    try:
        with xopen(draft, "wt", threads=0, encoding="utf-8", newline="\n") as file:
            yield file  # type: ignore[misc]
        if not is_special:
            draft.replace(path)
    finally:
        if not is_special:
            draft.unlink(missing_ok=True)
