"""What the files in configs/ share, and how one is loaded."""

import inspect
import re
import runpy
import traceback
from pathlib import Path

from ml_collections import ConfigDict

from transformer.config import default_config
from transformer.errors import UserError

_PACKAGE = Path(__file__).parent
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").exists() else _PACKAGE.parent / "configs"


def paper_base(source: str, target: str) -> ConfigDict:
    """Transformer (base) on WMT14, from English into German or French. Most of it is the defaults."""
    config, dataset = default_config(), f"tfds:wmt14_translate/{target}-{source}"
    config.data.update(source_language=source, target_language=target, row_length=256)
    config.data.update(train=f"{dataset}:train", dev=f"{dataset}:validation", test=f"{dataset}:test")
    config.train.save_state_every = 25_000  # The clock saves in between.
    config.published.update(
        name="Table 2, Transformer (base model)", test_set=f"newstest2014 {source}-{target}", flops=3.3e18
    )
    if target == "de":
        config.data.expected_pairs = 4_500_000
        config.published.update(metric="compound_split_bleu", bleu=27.3)
    else:
        # The paper's 36 million of 40.8 million pairs implies a filter. This one is fairseq's.
        config.data.update(vocab_size=32_000, max_words=250, max_ratio=1.5, expected_pairs=36_000_000)
        config.published.update(metric="tokenized_bleu", bleu=38.1)
        config.published.note = "The paper does not say which BLEU this is: tokenized is assumed."
    return config


def paper_big(source: str, target: str) -> ConfigDict:
    config = paper_base(source, target)
    config.model.update(d_model=1024, d_ff=4096, heads=16, dropout=0.3 if target == "de" else 0.1)
    config.train.update(steps=300_000, checkpoint_every=600, keep_checkpoints=20)
    config.decode.average = 20
    config.published.update(name="Table 2, Transformer (big)", bleu=28.4 if target == "de" else 41.8, flops=2.3e19)
    return config


def load_config(name: str) -> ConfigDict:
    """A config by its path, or a packaged one by name. `table3:N=2` passes `N=2` to its `get_config`."""
    file, variant = re.fullmatch(r"((?:[A-Za-z]:[/\\])?[^:]*):?(.*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    path = next((path for path in (Path(file).expanduser(), CONFIGS / f"{file}.py") if path.is_file()), None)
    if path is None:
        packaged = ", ".join(sorted(path.stem for path in CONFIGS.glob("*.py")))
        raise UserError(f"the config {file} does not exist. Give a file's path, or one of: {packaged}.")
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        if get_config is None:
            raise UserError(f"{path} is not a config: it has no get_config(). See configs/demo.py.")
        if variant and not inspect.signature(get_config).parameters:
            raise UserError(f"{path} has no variants. Remove :{variant}")
        config = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except Exception as error:  # It is the user's own code, so anything may go wrong in it.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{where}: {type(error).__name__}: {error}. Correct the config.") from None
    if not isinstance(config, ConfigDict | dict):
        raise UserError(f"get_config() in {path} returns no config. End it with: return config")
    return config
