"""Every setting, with its default, its meaning and its range.

Config files and the command line edit a `ConfigDict`. `Config.from_dict` checks it and freezes it
for the rest of the package. A stored run that lacks a setting takes it from runs/upgrade.py.
"""

import dataclasses
import difflib
import re
import sys
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from transformer.errors import UserError
from transformer.setting import UserSettings, check_fields, checked, checked_user_setting, flatten, nest, setting

if typing.TYPE_CHECKING:
    from ml_collections import ConfigDict


class _Corpora(dict):
    """`data.corpora`: from each entry's name to the settings that it gives."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(flatten(self).items()))


@dataclass(frozen=True, kw_only=True)
class _OnlyOfAnEntry:
    weight: float = setting(1.0, "Its share of the target tokens, relative to the other entries.", least=0)
    tag: str = setting("", "A word that starts each of its sources, as one subword. Empty: none.")


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    # What is learned
    task: str = setting(
        "translation",
        "What the corpus holds and what is learned from it. `text`, `masked` and `denoising` read plain text.",
        choices=("translation", "text", "masked", "denoising", "preferences"),
        fixed=True,
    )
    noise_share: float = setting(0.15, "Share of the tokens that `masked` and `denoising` hide.", above=0, below=1)
    span_length: float = setting(3.0, "Mean tokens in a span that `denoising` hides.", least=1)

    # Which text
    source_language: str = setting("en", "Language to translate from: a file suffix or a column name.")
    target_language: str = setting("de", "Language to translate into. It also picks BLEU's tokenizer.")
    dir: str = setting(
        "", "Folder for relative corpus names, TFDS's data folder, or `hf://datasets/OWNER/NAME`.", free=True
    )
    train: str = setting("train", "Training corpus.", free=True)
    dev: str = setting("", "Corpus scored during training, or `held_out:N`. Empty: none.", free=True)
    test: str = setting("", "Corpus scored once, after training, or `held_out:N`. Empty: none.", free=True)
    source_column: str = setting(
        "", "The source's column in a table, by name or by number from 1. Empty: found by its language.", free=True
    )
    target_column: str = setting("", "The target's column, likewise.", free=True)
    tables: str = setting(
        "auto",
        "Quotation marks in a TSV or CSV enclose cells (`quoted`), are text (`raw`), or are judged by the file. "
        "`lenient` takes a TSV as `raw` unless its header is quoted, and looks for no title or shifted cell.",
        choices=("auto", "quoted", "raw", "lenient"),
        free=True,
    )
    download_url: str = setting("", "Where the files in `downloads` come from.", free=True)
    downloads: tuple[str, ...] = setting((), "Files fetched when missing, each `NAME:SHA256`.", free=True)
    corpora: Any = field(default_factory=_Corpora)
    temperature: float = setting(
        0.0, "With `data.corpora`, each weight is multiplied by size ** (1 / temperature). 0: it is not.", least=0
    )

    # Which pairs train
    max_length: int = setting(
        256,
        "Training drops a pair with more subwords on a side, the end token included. For plain text, a window's size.",
        least=2,
        below=4097,
    )
    max_words: int = setting(0, "Training drops a pair with more words on a side. 0: no limit.", least=0)
    max_ratio: float = setting(0.0, "Training drops a pair whose word counts differ more. 0: no limit.", least=0)
    drop_overlap: bool = setting(True, "Training drops a pair that has a sentence of any dev or test set.")
    drop_repeats: bool = setting(False, "Training drops a pair that came before in its corpus.")
    drop_untranslated: bool = setting(False, "Training drops a pair whose two sides are the same.")
    check_languages: bool = setting(True, "Refuse a corpus whose two languages are the other way round.", free=True)
    expected_pairs: int = setting(0, "Warn if the pairs kept are not within 10% of this. 0: never.", least=0)

    # The vocabulary (section 5.1)
    clean_sources: bool = setting(True, "Each source is put in Unicode's form NFC, and loses its invisible marks.")
    fold_apostrophes: bool = setting(False, "The model reads and learns `'` in the place of `’`.")
    vocabulary: str = setting(
        "bpe", "With `characters`, each is one subword, and `vocab_size` is a limit.", choices=("bpe", "characters")
    )
    vocab_size: int = setting(37_000, "Subwords, shared by both languages.", least=262, below=2**22)
    vocab_sample: int = setting(1_000_000, "Pairs sampled to train the vocabulary.", least=1)
    tokenizer: str = setting("", "Your own SentencePiece model. Empty: one is trained.", free=True)
    add_letters: bool = setting(
        True, "The vocabulary of `train.init_from` gains the letters of the training text that it lacks.", free=True
    )
    subword_dropout: float = setting(
        0.0,
        "BPE-dropout: the chance that a merge is skipped, drawn anew each time that a pair is seen.",
        least=0,
        below=1,
    )
    prefix: str = setting(
        "auto", "Text that starts each source of an imported model. `auto`: its task or tag for the two languages."
    )

    # Batches and prepared data
    row_length: int = setting(
        0, "Tokens in a packed row; longer pairs get longer rows. 0: chosen from the data.", least=0, below=4097
    )
    cache_dir: str = setting("", "Folder for prepared data. Empty: the user's cache folder.", free=True)

    # Scoring
    tokenized: bool = setting(False, "The text is already tokenized, so BLEU splits it at spaces only.", free=True)
    bleu_tokenizer: str = setting(
        "", "One of sacreBLEU's tokenizers, such as `intl` or `char`. Empty: chosen by the language.", free=True
    )

    def __post_init__(self) -> None:
        check_fields(self, "data.")
        defaults = dataclasses.asdict(_OnlyOfAnEntry())
        entries = ((name, defaults | dict(given)) for name, given in sorted(dict(self.corpora).items()))
        object.__setattr__(self, "corpora", _Corpora(entries))

    @property
    def is_plain_text(self) -> bool:
        return self.task in ("text", "masked", "denoising")

    def entries(self) -> "dict[str, DataConfig]":
        """The whole settings of each corpus. Without `corpora` there is one, whose name is empty."""
        if not self.corpora:
            return {"": self}
        return {
            name: dataclasses.replace(self, corpora={}, **{key: given[key] for key in given if key in _INHERITED})
            for name, given in self.corpora.items()
        }


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    # Sizes (Table 3)
    family: str = setting(
        "transformer",
        "Which model.",
        choices=("transformer", "decoder_only", "encoder_only", "gnmt", "conv_s2s", "bytenet", "moe"),
        architecture=True,
    )
    encoder_layers: int = setting(6, "N of the encoder.", least=1, below=1025, architecture=True)
    decoder_layers: int = setting(6, "N of the decoder.", least=1, below=1025, architecture=True)
    d_model: int = setting(
        512, "Width of the embeddings and the residual stream.", least=2, below=2**15 + 1, architecture=True
    )
    d_ff: int = setting(2048, "Width of the feed-forward layer.", least=1, below=2**18 + 1, architecture=True)
    heads: int = setting(8, "Attention heads.", least=1, below=1025, architecture=True)
    kv_heads: int = setting(
        0, "Heads of keys and values, each shared by a group of queries. 0: `heads`.", least=0, architecture=True
    )
    d_k: int = setting(
        0, "Width of a head's queries and keys. 0: `d_model / heads`.", least=0, below=2**15 + 1, architecture=True
    )
    d_v: int = setting(
        0, "Width of a head's values. 0: `d_model / heads`.", least=0, below=2**15 + 1, architecture=True
    )

    # Dropout (section 5.4)
    dropout: float = setting(0.1, "On each sub-layer's output and on the embedding sums.", least=0, below=1)
    attention_dropout: float = setting(0.0, "On the attention weights.", least=0, below=1)
    relu_dropout: float = setting(0.0, "After the feed-forward layer's ReLU, or its gate.", least=0, below=1)

    # Layers
    attention_scores: str = setting(
        "scaled", "How a query scores a key.", choices=("scaled", "unscaled", "additive"), architecture=True
    )
    feed_forward: str = setting(
        "relu",
        "The activation. `gelu_tanh` is GPT-2's. `swiglu` and `geglu` have a third matrix, of the same size.",
        choices=("relu", "gelu", "gelu_tanh", "swish", "swiglu", "geglu"),
        architecture=True,
    )
    biases: bool = setting(True, "The projections of attention and the feed-forward layer add one.", architecture=True)
    pre_norm: bool = setting(False, "Normalise before each sub-layer, and once after each stack.", architecture=True)
    norm: str = setting("layer", "LayerNorm, or RMSNorm.", choices=("layer", "rms"), architecture=True)
    norm_bias: bool = setting(True, "LayerNorm adds one.", architecture=True)
    norm_epsilon: float = setting(1e-6, "Added to the variance in each norm.", above=0, architecture=True)

    # Embeddings and positions
    tie_embeddings: bool = setting(True, "One matrix for the source, the target and the output.", architecture=True)
    tie_output: bool = setting(
        True, "False: the output has its own matrix, even if the source and the target share one.", architecture=True
    )
    output_bias: bool = setting(False, "The logits get a bias too.", architecture=True)
    scale_embeddings: bool = setting(True, "Multiply embeddings by the root of `d_model`.", architecture=True)
    embedding_norm: bool = setting(False, "Normalise the sum of embeddings and positions.", architecture=True)
    positions: str = setting(
        "sinusoidal",
        "Position signal. `relative` is T5's.",
        choices=("sinusoidal", "learned", "rotary", "relative", "none"),
        architecture=True,
    )
    max_positions: int = setting(512, "Rows of a learned position table.", least=2, below=2**20, architecture=True)
    rotary_base: float = setting(10_000.0, "Base of the rotary positions' wavelengths.", above=1, architecture=True)
    relative_buckets: int = setting(
        32, "Groups of distances, for relative positions.", least=4, below=2**16, architecture=True
    )
    relative_distance: int = setting(
        128, "Longer distances share the last group.", least=3, below=2**16, architecture=True
    )

    # Experts
    experts: int = setting(
        0,
        "Experts of width `d_ff` in the place of each feed-forward layer. 0: none, or 32 in the family `moe`.",
        least=0,
        below=4097,
        architecture=True,
    )
    experts_per_token: int = setting(2, "How many of them each token goes through.", least=2, architecture=True)
    balance_loss: float = setting(0.01, "Weight of the experts' importance loss, and of their load loss.", least=0)

    # A decoder alone
    source_both_ways: bool = setting(False, "In `decoder_only`, a source token sees later ones.", architecture=True)
    restart_positions: bool = setting(False, "In `decoder_only`, a target's positions start at 0.", architecture=True)
    source_loss: float = setting(0.0, "In `decoder_only`, the weight of predicting the source too.", least=0)
    absent_tokens: tuple[int, ...] = setting(
        (),
        "Which of our ids 0, 1 and 3 an imported decoder lacks. Its end token stands for a missing start token.",
        architecture=True,
    )

    # Other families
    lstm_cells: int = setting(
        0, "An LSTM's cells, projected to `d_model`. 0: `d_model`.", least=0, below=2**16, architecture=True
    )
    conv_widths: tuple[int, ...] = setting(
        (), "Width of each layer of a `conv_s2s` stack. Empty: `d_model`.", architecture=True
    )
    conv_kernels: tuple[int, ...] = setting((), "Their kernel sizes. Empty: 3.", architecture=True)

    # Speed and memory
    dtype: str = setting(
        "auto",
        "Inputs of matrix products, and most activations. `auto` takes the faster.",
        choices=("auto", "float32", "bfloat16"),
    )
    attention_kernel: str = setting(
        "auto",
        "`cudnn` fuses attention on NVIDIA GPUs, and `pallas` on TPUs. `auto` tries that against `plain` at a launch.",
        choices=("auto", "plain", "cudnn", "pallas"),
        free=True,
    )
    remat: bool = setting(False, "Recompute each layer in the backward pass, to save memory.", free=True)
    user: Any = field(default_factory=UserSettings)  # `Config.user`, for the user's layers to read.

    def __post_init__(self) -> None:
        check_fields(self, "model.")
        if self.family == "moe" and not self.experts:
            object.__setattr__(self, "experts", 32)
        self._check_family()
        for name in ("d_k", "d_v"):
            if getattr(self, name) == 0:
                if self.d_model % self.heads and self.family in TRANSFORMERS:
                    raise UserError(
                        f"model.heads={self.heads} does not divide model.d_model={self.d_model}. "
                        "Change one of them, or set model.d_k and model.d_v."
                    )
                object.__setattr__(self, name, self.d_model // self.heads)
        if self.kv_heads and self.heads % self.kv_heads:
            raise UserError(f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}. Change one.")
        if self.positions == "rotary" and self.d_k % 2:
            raise UserError(f"rotary positions turn channels in pairs. Make model.d_k even: it is {self.d_k}.")
        if self.relative_distance <= self.relative_buckets // 2:
            raise UserError("model.relative_distance must be more than half of model.relative_buckets. Raise it.")
        if self.attention_kernel not in ("auto", "plain") and not self.is_fusable:
            raise UserError(
                f"model.attention_kernel={self.attention_kernel} needs bfloat16, scaled scores, no attention dropout, "
                "and d_k = d_v, a multiple of 8 up to 128. Use model.attention_kernel=plain."
            )

    @property
    def is_fusable(self) -> bool:
        has_usual_heads = self.d_k == self.d_v <= 128 and self.d_k % 8 == 0 and self.attention_scores == "scaled"
        return has_usual_heads and not self.attention_dropout and self.dtype != "float32"

    def _check_family(self) -> None:
        for name, families in _ONLY_OF_FAMILIES.items():
            if getattr(self, name) and self.family not in families:
                raise UserError(f"model.{name} is not for the family {self.family}. It needs {' or '.join(families)}.")
        if self.family in ("gnmt", "moe") and min(self.encoder_layers, self.decoder_layers) < 2:
            raise UserError(f"{self.family} needs model.encoder_layers and model.decoder_layers to be 2 or more.")
        if self.source_both_ways and self.source_loss:
            raise UserError("model.source_both_ways shows the tokens that model.source_loss predicts. Choose one.")
        if not set(self.absent_tokens) <= {0, 1, 3}:
            raise UserError("model.absent_tokens can only hold 0, 1 and 3. Leave it to the command import.")
        if 0 < self.experts < self.experts_per_token:
            raise UserError(f"model.experts must be at least model.experts_per_token, {self.experts_per_token}, or 0.")
        for name in ("conv_widths", "conv_kernels"):
            sizes = getattr(self, name)
            if sizes and not (min(sizes) > 0 and len(sizes) == self.encoder_layers == self.decoder_layers):
                raise UserError(f"model.{name} must have a positive number for each layer, in two stacks of one depth.")

    def unused_settings(self) -> list[str]:
        """Switches that are set, and that this family does not read. A config of another family may have set them."""
        names = ["relu_dropout"] if self.experts else []
        if self.family not in TRANSFORMERS:
            names = [*_ONLY_OF_THE_TRANSFORMER] + ([] if self.experts else ["feed_forward", "biases"])
        return [f"model.{name}" for name in names if getattr(self, name) != getattr(ModelConfig, name)]

    @property
    def row_positions(self) -> int:
        """How many positions it can tell apart."""
        is_learned = self.positions == "learned" if self.family in TRANSFORMERS else self.family == "conv_s2s"
        return self.max_positions if is_learned else sys.maxsize

    @property
    def most_positions(self) -> int:
        """Of one side of a pair. A decoder alone may have to number both sides in a row."""
        shares_them = self.family == "decoder_only" and not self.restart_positions
        return self.row_positions // 2 if shares_them else self.row_positions


TRANSFORMERS = "transformer", "decoder_only", "encoder_only"  # The families that are made of the paper's layers.
_ONLY_OF_THE_TRANSFORMER = (
    "attention_dropout", "relu_dropout", "pre_norm", "norm", "attention_scores", "positions", "remat", "output_bias",
    "norm_bias", "scale_embeddings", "embedding_norm", "rotary_base",
)  # fmt: skip
_ONLY_OF_FAMILIES = {
    "kv_heads": TRANSFORMERS,
    "experts": (*TRANSFORMERS, "moe"),
    "source_both_ways": ("decoder_only",),
    "restart_positions": ("decoder_only",),
    "source_loss": ("decoder_only",),
    "absent_tokens": ("decoder_only",),
    "lstm_cells": ("gnmt", "moe"),
    "conv_widths": ("conv_s2s",),
    "conv_kernels": ("conv_s2s",),
}


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    # The learning rate (Equation 3)
    warmup_steps: int = setting(4000, "Steps over which the learning rate rises.", least=1)
    rate_scale: float = setting(1.0, "Multiplies Equation 3.", above=0)
    learning_rate: float = setting(
        0.0, "The peak rate, at the warmup's end. It replaces `rate_scale`. 0: unset.", least=0
    )
    embedding_rate: float = setting(
        1.0, "Multiplies the rate, and so the weight decay, of the parameters that have a `vocab` axis.", above=0
    )
    schedule: str = setting(
        "inverse_sqrt",
        "From the same peak, `linear` falls to zero at `train.steps`, `cosine` to a tenth, and `constant` stays.",
        choices=("inverse_sqrt", "linear", "cosine", "constant"),
    )

    # The update
    name: str = setting("adam", "`sgd` follows the gradient as it is.", choices=("adam", "sgd"), fixed=True)
    beta1: float = setting(0.9, "Adam's decay of the mean.", least=0, below=1)
    beta2: float = setting(0.98, "Adam's decay of the variance.", least=0, below=1)
    epsilon: float = setting(1e-9, "Added to Adam's denominator.", above=0)
    momentum: float = setting(0.0, "Nesterov momentum, for `sgd`. 0: none.", least=0, below=1, fixed=True)
    muon: bool = setting(False, "Muon updates the layers' matrices, and Adam the rest.", fixed=True)
    clip_norm: float = setting(0.0, "Largest global gradient norm. 0: no clipping.", least=0)
    weight_decay: float = setting(0.0, "Decoupled decay of all but biases and layer norms.", least=0)

    def __post_init__(self) -> None:
        check_fields(self, "optimizer.")
        if self.name == "sgd" and self.muon:
            raise UserError("optimizer.muon works beside Adam, and not beside sgd. Add --config.optimizer.muon=false")
        if self.name == "adam" and self.momentum:
            raise UserError("optimizer.momentum is for optimizer.name=sgd. Adam's momentum is optimizer.beta1.")

    @property
    def ends_with_the_run(self) -> bool:
        """Whether every step's rate depends on `train.steps`."""
        return self.schedule in ("linear", "cosine")


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    # Steps and batches
    steps: int = setting(
        100_000, "Updates in all. Not free under a linear or cosine schedule.", least=1, below=2**31, free=True
    )
    batch_tokens: int = setting(25_000, "Mean real target tokens a step, over all devices.", least=1, below=2**26)
    accumulation: int = setting(
        1,
        "Microbatches that a batch is computed in, to save memory. A CPU may use more.",
        least=1,
        below=2**16,
        free=True,
    )
    skip_steps: tuple[int, ...] = setting((), "Steps whose batch makes no update.", free=True)

    # The loss
    label_smoothing: float = setting(0.1, "Probability moved from the true token to the rest.", least=0, below=1)
    r_drop: float = setting(0.0, "R-Drop's weight on the disagreement of two passes. 0: one pass.", least=0)
    z_loss: float = setting(0.0, "Weight of the squared logarithm of the softmax's denominator. 0: none.", least=0)

    # Feedback
    rl_samples: int = setting(
        0,
        "Train on the reward of this many samples of each sentence: their GLEU, as in GNMT. 0: on likelihood.",
        least=0,
        below=1025,
    )
    rl_likelihood: float = setting(0.017, "The weight of the reference's log-likelihood beside that reward.", least=0)
    rl_penalty: float = setting(
        0.0, "A sample's reward loses this for each nat by which it has become likelier.", least=0, fixed=True
    )
    preference_loss: str = setting("dpo", "The loss of `data.task=preferences`.", choices=("dpo", "cpo"), fixed=True)
    preference_beta: float = setting(0.1, "Multiplies the margin between a chosen and a rejected output.", above=0)

    # The first weights
    init_deviation: float = setting(
        0.0, "Draw every matrix as GPT-2 does, with this standard deviation. 0: as the authors' code does.", least=0
    )
    init_from: str = setting(
        "",
        "A run whose weights and vocabulary this one starts from. Empty: none. A resume may only move it.",
        free=True,
    )
    inherit: bool = setting(
        False, "An empty language, and the architecture's defaults, give way to those of `train.init_from`.", free=True
    )
    new_parameters: tuple[str, ...] = setting((), "Patterns of parameters that `train.init_from` need not have.")
    freeze: tuple[str, ...] = setting((), "Parameters that do not train, as patterns such as `encoder_*,embedding`.")

    # Logging and scoring
    log_every: int = setting(100, "Steps between lines of `metrics.jsonl`.", least=1, free=True)
    eval_every: int = setting(5000, "Steps between dev scores.", least=1, free=True)
    bleu_every: int = setting(
        0, "Steps between the dev scores that have BLEU, and not just perplexity. 0: `eval_every`.", least=0, free=True
    )
    keep_best: bool = setting(False, "Also keep the checkpoint with the best dev score.", free=True)
    best_by: str = setting(
        "dev_sacrebleu", "That score: `dev_sacrebleu`, `dev_perplexity`, or one of your own.", free=True
    )
    patience: int = setting(
        0, "Stop after this many dev scores without a new best, and keep the best. 0: never.", least=0, free=True
    )

    # Checkpoints
    checkpoint_every: int = setting(1500, "Steps between the checkpoints that are averaged.", least=1, free=True)
    keep_checkpoints: int = setting(5, "How many of those are kept.", least=2, free=True)
    moving_average: float = setting(
        0.0, "Decay of a moving average of the weights, used in their place. 0: none.", least=0, below=1, fixed=True
    )
    save_state_every: int = setting(
        0, "Steps between resumable checkpoints. 0: `checkpoint_every`.", least=0, free=True
    )
    save_state_minutes: float = setting(
        10.0, "Most minutes between resumable checkpoints. 0: no clock.", least=0, free=True
    )

    # Debugging
    profile_steps: tuple[int, ...] = setting((), "The first and the last step of a profiler trace.", free=True)
    deterministic: bool = setting(False, "On a GPU, use only kernels that repeat bit for bit.", free=True)

    def __post_init__(self) -> None:
        check_fields(self, "train.")
        if self.rl_samples == 1:
            raise UserError("a sample is judged against the others of its sentence. Set train.rl_samples to 2 or more.")
        if self.rl_samples and self.r_drop:
            raise UserError("train.rl_samples trains without dropout, which train.r_drop needs. Set one of them to 0.")
        if self.bleu_every % self.eval_every:
            raise UserError(
                f"train.bleu_every={self.bleu_every} is not a multiple of train.eval_every={self.eval_every}. "
                "Change it, or set it to 0."
            )
        if self.bleu_every > self.eval_every and self.tracks_best and self.best_by != "dev_perplexity":
            raise UserError("finding the best BLEU needs every one. Set train.bleu_every=0, or change train.best_by.")

    @property
    def passes(self) -> int:
        return 2 if self.r_drop else 1

    @property
    def tracks_best(self) -> bool:
        return self.keep_best or self.patience > 0

    def has_lost_patience(self, scores_since_best: int) -> bool:
        return 0 < self.patience <= scores_since_best


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    # Which weights
    weights: str = setting("average", "Which weights are used.", choices=("average", "best"), free=True)
    average: int = setting(5, "Final checkpoints whose weights are averaged.", least=1, free=True)

    # The search (section 6.1)
    method: str = setting(
        "beam", "`mbr` takes the sample that is most like the others.", choices=("beam", "sample", "mbr"), free=True
    )
    beam_size: int = setting(4, "Hypotheses kept. 1 is greedy search.", least=1, below=1025, free=True)
    length_penalty: float = setting(0.6, "The power in ((5 + length) / 6) ** power.", least=0, below=10, free=True)
    length_offset: int = setting(
        5, "The 5 there. With 0, scores are divided by length ** power.", least=0, below=4097, free=True
    )
    extra_length: int = setting(
        50,
        "Subwords that an output may have beyond its source's. For characters, the default is 200.",
        least=0,
        below=4097,
        free=True,
    )
    coverage_penalty: float = setting(
        0.0, "GNMT's weight on the source subwords that an output has not attended to. 0: none.", least=0, free=True
    )
    no_repeat_ngram: int = setting(
        0, "No sequence of this many subwords comes twice in an output. 0: any may.", least=0, below=33, free=True
    )
    stop: str = setting(
        "exact",
        "A beam search ends when no hypothesis can win, or sooner, as in CTranslate2: when `beam_size` have finished.",
        choices=("exact", "first_finished"),
        free=True,
    )

    # Sampling
    temperature: float = setting(1.0, "Sampling divides the log-probabilities by this.", least=0.01, free=True)
    top_k: int = setting(0, "Sample among this many likeliest tokens. 0: all.", least=0, free=True)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this probability.", above=0, free=True)
    seed: int = setting(0, "With a line's text, fixes its samples.", least=0, below=2**32, free=True)
    samples: int = setting(16, "Samples that `mbr` chooses among.", least=2, below=1025, free=True)

    # Lines
    task: str = setting(
        "auto",
        "Only a `translation` is done sentence by sentence, or keeps a line's layout. "
        "`auto`: it is one if the two languages differ and `data.prefix` asks for nothing else.",
        choices=("auto", "translation", "other"),
        free=True,
    )
    copy_symbols: bool = setting(
        True,
        "Copy the characters that the vocabulary lacks, and in a translation each line without letters.",
        free=True,
    )
    split_sentences: bool = setting(
        False, "`translate` translates each sentence of a line alone. Scoring never does.", free=True
    )
    max_length: int = setting(
        256,
        "A source with more subwords is translated in parts. Training raises the default to `data.max_length`. "
        "For plain text it is the context, and training sets it to `data.max_length`.",
        least=2,
        below=4097,
        free=True,
    )
    batch_size: int = setting(
        0, "Short sentences searched at once on a device. 0: by device.", least=0, below=2**16, free=True
    )

    @property
    def uses_coverage(self) -> bool:
        return self.method == "beam" and self.coverage_penalty > 0

    def __post_init__(self) -> None:
        check_fields(self, "decode.")
        if self.top_p > 1:
            raise UserError(f"decode.top_p is a probability: it must be at most 1, not {self.top_p}.")
        for name in ("temperature", "top_k", "top_p"):
            if self.method == "beam" and getattr(self, name) != getattr(DecodeConfig, name):
                raise UserError(f"beam search has no use for decode.{name}. Add --config.decode.method=sample")


@dataclass(frozen=True, kw_only=True)
class MeshConfig:
    data: int = setting(-1, "Devices that split the batch. -1: those left over.", least=-1, free=True)
    fsdp: int = setting(1, "Devices that split the batch, the weights and Adam's state.", least=1, free=True)
    tensor: int = setting(1, "Devices that split the heads, `d_ff` and the vocabulary.", least=1, free=True)

    def __post_init__(self) -> None:
        check_fields(self, "mesh.")


@dataclass(frozen=True, kw_only=True)
class PublishedConfig:
    name: str = setting("", "The published system that this config follows. Empty: none.", free=True)
    test_set: str = setting("", "Where it was scored, such as `newstest2014 en-de`.", free=True)
    metric: str = setting(
        "sacrebleu",
        "Which BLEU it reports.",
        choices=("sacrebleu", "tokenized_bleu", "compound_split_bleu", "paper_bleu"),
        free=True,
    )
    bleu: float = setting(0.0, "Its score.", least=0, free=True)
    perplexity: float = setting(0.0, "Its perplexity per subword. 0: not given.", least=0, free=True)
    flops: float = setting(0.0, "Its cost as time x devices x rate. 0: not given.", least=0, free=True)
    note: str = setting("", "A caveat shown beside the score.", free=True)

    def __post_init__(self) -> None:
        check_fields(self, "published.")


@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = setting(0, "Fixes the initial weights, every batch and every dropout mask.", least=0, below=2**32)
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    train: TrainConfig = TrainConfig()
    decode: DecodeConfig = DecodeConfig()
    mesh: MeshConfig = MeshConfig()
    published: PublishedConfig = PublishedConfig()
    user: Any = field(default_factory=UserSettings)

    def __post_init__(self) -> None:
        check_fields(self, "")
        object.__setattr__(self, "user", UserSettings(self.user or self.model.user))
        object.__setattr__(self, "model", dataclasses.replace(self.model, user=self.user))

    @classmethod
    def from_dict(cls, values: "Mapping[str, Any] | ConfigDict") -> Self:
        """Checks nested settings and freezes them. A missing one takes its default."""
        nested = nest({name: _checked(name, value) for name, value in _once_each(values).items()})
        groups = {name: kind(**nested.get(name, {})) for name, kind in _groups()}
        config = cls(seed=nested.get("seed", cls.seed), user=nested.get("user", {}), **groups)
        config._check_together()
        return config

    def flat(self) -> dict[str, Any]:
        return _once_each(dataclasses.asdict(self))

    def as_given(self) -> dict[str, Any]:
        """`flat`, with 0 for a head width that only follows from `d_model / heads`."""
        values, model = self.flat(), self.model
        return values | {name: 0 for name in ("model.d_k", "model.d_v") if values[name] * model.heads == model.d_model}

    def override(self, changes: Mapping[str, Any]) -> Self:
        """A copy with some settings, named as in `decode.beam_size`, changed. Head widths go on following."""
        given = self.as_given()
        check_known(flatten(changes), given)
        return self.from_dict(given | dict(changes))

    @property
    def has_reference(self) -> bool:
        """Whether the loss compares the model with the weights that it started from."""
        return bool(self.train.rl_penalty) or (self.data.task, self.train.preference_loss) == ("preferences", "dpo")

    @property
    def smoothing(self) -> float:
        """Any but a translation's would put its share of random tokens into each sample."""
        return self.train.label_smoothing if self.data.task == "translation" and not self.train.rl_samples else 0.0

    def for_training(self) -> Self:
        """Where they are at their defaults, some settings follow the task, the training text and the vocabulary."""
        self._check_task()
        changes: dict[str, Any] = {}
        follows = self.data.is_plain_text or self.decode.max_length < self.data.max_length
        if follows and self.decode.max_length == DecodeConfig.max_length:
            changes["decode.max_length"] = self.data.max_length
        if self.data.task == "text" and self.decode.beam_size == DecodeConfig.beam_size:
            changes["decode.beam_size"] = 1  # So that `generate` can print as it goes.
        if self.data.is_plain_text and self.train.best_by == TrainConfig.best_by:
            changes["train.best_by"] = "dev_perplexity"
        if self.data.vocabulary == "characters" and self.decode.extra_length == DecodeConfig.extra_length:
            changes["decode.extra_length"] = 4 * DecodeConfig.extra_length  # About as much text.
        return self.override(changes) if changes else self

    def _check_task(self) -> None:
        """Only once a run has inherited its family."""
        task, model, train = self.data.task, self.model, self.train
        needed = {"text": "decoder_only", "masked": "encoder_only"}.get(task)
        if needed and model.family != needed:
            raise UserError(f"data.task={task} needs model.family={needed}, and this is {model.family}. Change one.")
        if model.family == "encoder_only" and task != "masked":
            raise UserError("model.family=encoder_only writes no text. Set data.task=masked, or change the family.")
        if task == "text" and (model.source_both_ways or model.restart_positions or model.source_loss):
            raise UserError("data.task=text has no source. Leave out the model's settings for a source and a target.")
        if task == "preferences" and not train.init_from:
            raise UserError("data.task=preferences refines a trained run. Name it as train.init_from.")
        if task != "translation" and (train.rl_samples or self.data.subword_dropout):
            raise UserError(f"train.rl_samples and data.subword_dropout are not for data.task={task}. Set them to 0.")
        if task == "preferences" and (train.r_drop or train.z_loss):
            raise UserError("data.task=preferences has a loss of its own. Set train.r_drop and train.z_loss to 0.")
        if train.rl_penalty and not train.rl_samples:
            raise UserError("train.rl_penalty lowers the reward of samples. Set train.rl_samples, or leave it out.")
        if task in ("masked", "denoising") and self.data.max_length < 4:
            raise UserError(f"data.task={task} has to hide a part of each window. Set data.max_length to 4 or more.")

    def _check_together(self) -> None:
        data, model, train = self.data, self.model, self.train
        if self.decode.average > self.train.keep_checkpoints:
            raise UserError(
                f"decode.average={self.decode.average} needs more checkpoints than train.keep_checkpoints="
                f"{self.train.keep_checkpoints} keeps. Average fewer, or keep more."
            )
        if (most := model.row_positions if data.task == "text" else model.most_positions) < data.max_length:
            twice = "twice " if most < model.row_positions else ""
            raise UserError(f"model.max_positions must be at least {twice}data.max_length, which is {data.max_length}.")
        if data.corpora and not data.is_plain_text and model.most_positions < data.max_length + 2:
            raise UserError(f"model.max_positions must be at least {data.max_length + 2}, to leave room for two tags.")
        if train.inherit and not train.init_from:
            raise UserError("this config fine-tunes a run. Name it, as in --config.train.init_from=runs/t5")
        _check_corpora(data, may_lack_languages=train.inherit)
        if train.tracks_best and not any(entry.dev for entry in data.entries().values()):
            raise UserError("train.keep_best and train.patience need a dev set. Set data.dev, such as to held_out:500")
        if self.decode.weights == "best" and not train.tracks_best:
            raise UserError("decode.weights=best needs a run that trains with train.keep_best or train.patience.")
        if train.new_parameters and not train.init_from:
            raise UserError("train.new_parameters names what train.init_from lacks. Set that too, or leave it empty.")
        if train.init_from and data.tokenizer:
            raise UserError("train.init_from brings its own vocabulary. Leave data.tokenizer empty.")
        if train.r_drop and not (model.dropout or model.attention_dropout or model.relu_dropout):
            raise UserError("train.r_drop compares two dropout masks. Set model.dropout above 0, or train.r_drop to 0.")
        traced = train.profile_steps
        if traced and not (len(traced) == 2 and 1 <= traced[0] <= traced[1] <= train.steps):
            raise UserError("train.profile_steps must be a first and a last step within train.steps, as in 10,12")

    def architecture_changes(self, before: "Config") -> dict[str, tuple[Any, Any]]:
        """Each setting that shapes the weights and differs, with its value there and here."""
        old, new = before.flat(), self.flat()
        shaping = (name for name, entry in SETTINGS.items() if entry.metadata.get("architecture"))
        return {name: (old[name], new[name]) for name in shaping if old[name] != new[name]}


def _check_corpora(data: DataConfig, may_lack_languages: bool) -> None:
    entries = data.entries()
    if len(entries) > _MOST_CORPORA:
        raise UserError(f"data.corpora has {len(entries)} entries. Join some with +, to have at most {_MOST_CORPORA}.")
    for name, entry in entries.items():
        of = f"data.corpora.{name}" if name else "data"
        if not (entry.source_language and entry.target_language) and not may_lack_languages:
            raise UserError(f"{of}.source_language or {of}.target_language is empty. Name both.")
        if 0 < entry.max_ratio < 1:
            raise UserError(f"{of}.max_ratio is the longer side over the shorter: use 1 or more, or 0 for no limit.")
    if not any(entry.train for entry in entries.values()):
        raise UserError("data.train is empty. Name a corpus, such as --config.data.train=train.en,train.de")
    if not any(entry.train and data.corpora.get(name, {}).get("weight", 1) for name, entry in entries.items()):
        raise UserError("every training corpus of data.corpora has a weight of 0. Raise one.")


def _checked(name: str, value: Any) -> Any:
    if name.startswith("user."):
        return checked_user_setting(name, value)
    if name.endswith("_column") and type(value) is int:
        value = str(value)
    return checked(name, value, find_setting(name))


def _once_each(values: "Mapping[str, Any] | ConfigDict") -> dict[str, Any]:
    """Flat, and without the model's copy of the user's settings."""
    return {name: value for name, value in flatten(values).items() if not name.startswith("model.user.")}


def _groups() -> Iterator[tuple[str, Any]]:
    return ((group.name, group.type) for group in dataclasses.fields(Config) if dataclasses.is_dataclass(group.type))


SETTINGS: dict[str, dataclasses.Field] = {"seed": dataclasses.fields(Config)[0]} | {
    f"{group}.{entry.name}": entry for group, kind in _groups() for entry in dataclasses.fields(kind) if entry.metadata
}

_MOST_CORPORA = 256  # Each keeps three files open.
_INHERITED = (
    "source_language", "target_language", "dir", "train", "dev", "test", "tokenized", "download_url", "downloads",
    "max_words", "max_ratio", "expected_pairs", "source_column", "target_column", "bleu_tokenizer", "prefix",
    "tables", "drop_repeats", "drop_untranslated", "check_languages",
)  # fmt: skip
_OF_AN_ENTRY = {name: SETTINGS[f"data.{name}"] for name in _INHERITED}
_OF_AN_ENTRY |= {entry.name: entry for entry in dataclasses.fields(_OnlyOfAnEntry)}


def default_config() -> "ConfigDict":
    """Every default, for a config file to edit. The defaults are the paper's base model."""
    from ml_collections import ConfigDict

    return ConfigDict(
        nest({name: entry.default for name, entry in SETTINGS.items()} | {"data.corpora": {}, "user": {}})
    )


def find_setting(name: str) -> dataclasses.Field:
    if name.startswith("user."):
        raise UserError(f"unknown setting --config.{name}. Declare it in the config first: config.{name} = ...")
    if name.startswith("data.corpora"):
        return _find_entry_setting(name)
    if name not in SETTINGS:
        same_leaf = [known for known in SETTINGS if known.endswith("." + name.rpartition(".")[2])]
        guesses = same_leaf or difflib.get_close_matches(name, SETTINGS, n=1)
        cure = f"Did you mean {guesses[0]}?" if guesses else "docs/settings.md lists them."
        raise UserError(f"unknown setting --config.{name}. {cure}")
    return SETTINGS[name]


def _find_entry_setting(name: str) -> dataclasses.Field:
    if not (match := re.fullmatch(r"data\.corpora\.[\w-]{1,64}\.(\w+)", name)):
        raise UserError(f"{name} is no setting. Name an entry with one word, as in --config.data.corpora.fr.weight=3")
    if match[1] not in _OF_AN_ENTRY:
        raise UserError(f"unknown setting --config.{name}. An entry can set: {', '.join(_OF_AN_ENTRY)}.")
    return _OF_AN_ENTRY[match[1]]


def check_known(changes: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    """A misspelt entry of `data.corpora` would otherwise be a new one, which trains on `data.train`."""
    entries = {name.split(".")[2] for name in settings if name.startswith("data.corpora.")}
    for name in (name for name in changes if name not in settings):
        find_setting(name)
        entry = name.split(".")[2] if name.startswith("data.corpora.") else None
        if entry and entry not in entries and f"data.corpora.{entry}.train" not in changes:
            raise UserError(
                f"data.corpora has no entry {entry}. Its entries are: {', '.join(sorted(entries)) or 'none'}. "
                f"To add one, also give --config.data.corpora.{entry}.train"
            )
