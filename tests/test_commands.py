import gzip
import json
import math
import re
import subprocess
import sys

import pytest
import toy

import transformer

SENTENCES = [source for source, _ in toy.sentence_pairs(3, seed=7)]


def test_eval_gives_the_scores_that_training_ended_with(cli, unbroken):
    results = json.loads(cli("eval", f"--workdir={unbroken}", "--json", f"--baseline={unbroken}").out)
    assert results == json.loads((unbroken / "eval/test.json").read_text()) | {
        "baseline_sacrebleu": results["sacrebleu"],
        "p_value": 1,
    }
    assert {"sentences", "sacrebleu", "tokenized_bleu", "compound_split_bleu", "chrf"} < set(results)


def test_a_test_set_is_found_here_or_in_the_runs_data_dir(cli, unbroken, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toy.write_pairs("mine", toy.sentence_pairs(2))
    for name, count in (("dev", 7), ("mine", 2), ("mine.en,mine.de", 2)):
        assert len(cli("score", f"--workdir={unbroken}", f"--test={name}").out.splitlines()) == count


def test_scores_of_pairs_add_up_to_the_perplexity_and_match_the_search(cli, unbroken, tmp_path):
    rows = [line.split() for line in cli("score", f"--workdir={unbroken}").out.splitlines()]
    nats = -sum(float(row[0]) for row in rows) / sum(int(row[1]) for row in rows)
    assert math.exp(nats) == pytest.approx(
        json.loads((unbroken / "eval/test.json").read_text())["perplexity"], rel=1e-4
    )
    toy.write_pairs(tmp_path / "last", toy.sentence_pairs(12, seed=2)[-1:])
    alone = cli("score", f"--workdir={unbroken}", f"--test={tmp_path}/last").out.split()
    assert list(map(float, alone)) == pytest.approx(list(map(float, rows[-1])), abs=1e-3)


def test_one_line_in_gives_one_line_out_and_nothing_else(unbroken):
    lines = [SENTENCES[0], "", "   ", f"{SENTENCES[1]}\r\u2028\x85日本", SENTENCES[2]]
    command = [sys.executable, "-m", "transformer", "translate", f"--workdir={unbroken}"]
    result = subprocess.run(command, input="\n".join(lines).encode(), capture_output=True, cwd=toy.ROOT, check=True)
    outputs = result.stdout.decode().split("\n")[:-1]
    assert outputs == transformer.Translator.load(unbroken).translate(lines)
    assert [bool(output) for output in outputs] == [True, False, False, True, True]
    assert result.stderr.decode().splitlines() == ["Weights: the mean of step(s) 12, 18, 24"]


def test_files_in_and_out(cli, unbroken, tmp_path):
    path, flags = tmp_path / "text.gz", ("translate", f"--workdir={unbroken}")
    path.write_bytes(gzip.compress("\r\n".join(SENTENCES).encode()))
    best = cli(*flags, f"--input={path}").out.splitlines()
    listed = [line.split("\t") for line in cli(*flags, f"--input={path}", "--n_best=2").out.splitlines()]
    assert [(number, text) for number, _, text in listed[::2]] == list(zip("123", best, strict=True))
    (tmp_path / "link.gz").symlink_to(path)
    assert cli(*flags, f"--input={path}", f"--output={tmp_path}/link.gz").code == 0
    assert gzip.decompress(path.read_bytes()).decode().splitlines() == best
    (tmp_path / "bad").write_bytes(b"\xff")
    assert "line 1" in cli(*flags, f"--input={tmp_path}/bad", f"--output={path}").error()
    assert gzip.decompress(path.read_bytes()).decode().splitlines() == best
    (tmp_path / "empty").touch()
    assert cli(*flags, f"--input={tmp_path}/empty")[:2] == (0, "")


def test_an_over_long_line_is_split_with_a_warning_and_not_dropped(cli, unbroken, tmp_path):
    toy.write_pairs(tmp_path / "long", [(SENTENCES[0], "A"), (" ".join(SENTENCES * 30), "B " * 500)])
    result = cli("eval", f"--workdir={unbroken}", f"--test={tmp_path}/long", "--json", "--config.decode.max_length=20")
    assert json.loads(result.out)["sentences"] == 2
    assert "warning: line 2 has" in result.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.model.head=2"], "unknown setting --config.model.head. Did you mean model.heads?"),
        (["--config.steps=2"], "Did you mean train.steps?"),
        (["config.train.steps=2"], "lacks its two dashes"),
        (["--config.train.steps=1.5"], "train.steps must be a whole number"),
        (["--config.train.steps"], "needs a value"),
        (["--config.model.dropout=1"], "model.dropout must be below 1"),
        (["--config.model.dropout=nan"], "must be a finite number"),
        (["--config.model.heads=3"], "does not divide"),
        (["--config.model.dtype=float16"], "must be one of auto, float32, bfloat16"),
        (["--config.decode.average=5"], "train.keep_checkpoints=3"),
        (["--config.mesh.tensor=2"], "do not multiply to the 1 device"),
        (["--config.data.train=nowhere"], "nowhere.en does not exist"),
        (["--config.data.test=nowhere"], "nowhere.en does not exist"),
        (["--config.data.train=train.en,dev.de"], "has 450 lines but"),
        (["--config.data.max_length=2"], "leaves no pair to train on (dropped: 450 over data.max_length=2)"),
        (["--config=nothing"], "the config nothing does not exist"),
        (["--config=table3:Z"], "name a row of Table 3"),
        (["--config=README.md"], "README.md"),
        (["--processes=2"], "go together"),
        (["--wrokdir=x"], "unrecognized arguments: --wrokdir"),
    ],
)
def test_a_mistake_in_training_is_one_clear_line(cli, corpus, tmp_path, flags, message):
    assert message in cli(*toy.train_flags(corpus, tmp_path), *flags).error()
    assert not (tmp_path / "config.json").exists()


def test_other_mistakes_are_one_clear_line(cli, corpus, unbroken, tmp_path):
    files = [f"--hypothesis={corpus}/dev.de", f"--reference={corpus}/test.de", "--language=de"]
    assert "has 7 lines but" in cli("eval", *files).error()
    assert "either --workdir, or" in cli("eval", *files[:2]).error()
    assert "is not a run folder" in cli("eval", f"--workdir={tmp_path}").error()
    assert "is fixed by the run" in cli("eval", f"--workdir={unbroken}", "--config.model.heads=1").error()
    assert "does not exist" in cli("translate", f"--workdir={unbroken}", "--input=nowhere").error()
    (tmp_path / "config.json").write_text("{}")
    assert "is not a run's config" in cli(*toy.train_flags(corpus, tmp_path)).error()


def test_a_log_file_gets_progress_as_whole_lines(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("transformer.progress.SECONDS_BETWEEN_LINES", 0)
    messages = cli(*toy.train_flags(corpus, tmp_path, {"data.dev": "", "data.test": "", "train.steps": 3})).err
    assert re.search(r"^Training: .* 2/3 \[.*<.* tokens/s\]$", messages, re.MULTILINE)
    assert "\r" not in messages


def test_the_light_commands_load_no_heavy_library(corpus):
    script = f"""if True:
        import sys, transformer.cli.main as cli
        assert cli.run(["eval", "--hypothesis={corpus}/dev.de", "--reference={corpus}/dev.de", "--language=de"]) == 0
        assert not {{"jax", "flax", "tensorflow_datasets"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], cwd=toy.ROOT, check=True)
    for program in ("train.py", "eval.py"):
        assert b"--workdir" in subprocess.check_output([sys.executable, program, "--help"], cwd=toy.ROOT)
