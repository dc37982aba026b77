"""The WMT14 presets, from tiny archives laid out like the real ones, through TFDS's real builder."""

import gzip
import importlib.util
import io
import json
import tarfile

import pytest
import toy

from transformer import UserError
from transformer.config import DataConfig
from transformer.data.corpus import Corpus

# Only the archives' checksums are replaced. A download would fail the test, and not go out.
OFFLINE = """if True:
    import os, pathlib, sys, tensorflow_datasets as tfds
    from tensorflow_datasets.core.download import checksums, downloader
    from tensorflow_datasets.translate import wmt, wmt14
    manual = pathlib.Path(os.environ["ARCHIVES"])
    urls = {url for data in wmt.DATASET_MAP.values() for side in ("de", "fr") if side in data.sources
            for url in data.get_url(side) if (manual / url.split("/")[-1]).is_file()}
    wmt14.Wmt14Translate.url_infos = {url: checksums.compute_url_info(manual / url.split("/")[-1]) for url in urls}
    downloader._Downloader.download = None
"""
TRAIN = OFFLINE + "    import transformer.cli.main as cli; cli.main()"
BUILD = (
    OFFLINE
    + """    builder = tfds.builder("wmt14_translate/de-en", data_dir=sys.argv[1], file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""
)
SHRUNK = {name: value for name, value in toy.SETTINGS.items() if name not in ("data.train", "data.dev", "data.test")}
AWKWARD = [("a carriage\rreturn", "EIN WAGEN\rRÜCKLAUF"), ("a line\u2028separator", "EIN ZEILEN\u2028TRENNER")]
LOPSIDED = ("one", "ONE TWO THREE")


def write_archives(folder, language, test_pairs):
    """Returns the training pairs that it put in."""
    from tensorflow_datasets.translate import wmt, wmt14

    archives, train = {}, []
    subsets = wmt14.Wmt14Translate(config=f"{language}-en", data_dir=folder).subsets
    for seed, (split, name) in enumerate((split, name) for split, names in subsets.items() for name in names):
        pairs = {"train": [*toy.sentence_pairs(100, seed), *AWKWARD, LOPSIDED], "test": test_pairs}.get(
            split, toy.sentence_pairs(5)
        )
        train += pairs if split == "train" else []
        [url], paths = wmt.DATASET_MAP[name].get_url(language), wmt.DATASET_MAP[name].get_path(language)
        for path in paths:
            lines = [pair[".en" not in path[-7:]] for pair in pairs]
            if path.endswith(".sgm"):
                lines = ["<doc>", *(f'<seg id="{n}">{line}</seg>' for n, line in enumerate(lines, 1)), "</doc>"]
            content = "".join(line + "\n" for line in lines).encode()
            archives.setdefault(url.split("/")[-1], {})[path] = (
                gzip.compress(content) if path.endswith(".gz") else content
            )
    (folder / "downloads/manual").mkdir(parents=True)
    for name, members in archives.items():
        with tarfile.open(folder / "downloads/manual" / name, "w" if name.endswith(".tar") else "w:gz") as archive:
            for path, content in members.items():
                member = tarfile.TarInfo(path)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return train


def read(folder, name, **settings):
    return list(Corpus(f"tfds:wmt14_translate/{name}", DataConfig(dir=str(folder), **settings)).pairs())


@pytest.mark.full
@pytest.mark.parametrize(("language", "published"), [("de", "27.3"), ("fr", "38.1")])
def test_a_preset_goes_from_archives_to_its_row(real_data, tmp_path, language, published):
    test = list(
        Corpus(f"wmt14/newstest2014.en-{language}", DataConfig(dir=str(real_data), target_language=language)).pairs()
    )
    train = write_archives(tmp_path, language, [(" ".join(source.split()[:3]), target) for source, target in test])
    flags = [
        "train",
        f"--config=wmt14_en_{language}_base",
        f"--workdir={tmp_path}/run",
        f"--config.data.dir={tmp_path}",
    ]
    flags += [f"--config.{name}={value}" for name, value in SHRUNK.items()]
    result = toy.finish(toy.launch(flags, program=("-c", TRAIN), ARCHIVES=str(tmp_path / "downloads/manual")))
    assert result.code == 0
    assert f"published   {published} BLEU" in result.out
    assert ("tokenized is assumed" in result.out) == ("over data.max_ratio=1.5" in result.err) == (language == "fr")
    assert "but this recipe expects about" in result.err
    assert json.loads((tmp_path / "run/eval/test.json").read_text())["sentences"] == 3003
    assert sorted(read(tmp_path, f"{language}-en:train", target_language=language)) == sorted(train)

    # Prepared data needs no TensorFlow, and TFDS's import makes no noise.
    without = "import sys, transformer.cli.main as c; sys.exit(c.run(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    again = toy.finish(
        toy.launch(["prepare", *flags[1:2], *flags[3:], "--config.data.vocab_size=500"], program=("-c", without))
    )
    assert again.code == 0
    ours = "Preparing", "Training", "train:", "dev:", "test:", "warning: "
    assert all(line.startswith(ours) for line in again.err.splitlines())

    [shard] = tmp_path.glob("wmt14_translate/*/*/*train.tfrecord*")
    shard.write_bytes(shard.read_bytes().replace(b"carriage", b"marriage"))
    with pytest.raises(UserError, match="is damaged"):
        read(tmp_path, f"{language}-en:train", target_language=language)


@pytest.mark.full
def test_array_records_columns_and_slices(tmp_path):
    train = write_archives(tmp_path, "de", toy.sentence_pairs(4))
    assert (
        toy.finish(toy.launch([tmp_path], program=("-c", BUILD), ARCHIVES=str(tmp_path / "downloads/manual"))).code == 0
    )
    assert any(tmp_path.glob("wmt14_translate/*/*/*.array_record*"))
    pairs = read(tmp_path, "de-en:train")
    assert sorted(pairs) == sorted(train)
    assert read(tmp_path, "de-en:train[5:9]", source_language="de", target_language="en") == [
        p[::-1] for p in pairs[5:9]
    ]
    with pytest.raises(UserError, match="no text columns en and fr"):
        read(tmp_path, "de-en:train", target_language="fr")
    with pytest.raises(UserError, match="has no split dev"):
        read(tmp_path, "de-en:dev")


def test_without_tensorflow_one_message_gives_the_install_command(cli, tmp_path, monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "tensorflow" else find_spec(name, *more)
    )
    assert (
        "pip install '.[wmt]'" in cli("prepare", "--config=wmt14_en_de_base", f"--config.data.dir={tmp_path}").error()
    )
