"""BLEU in its three variants, and chrF. Each says which it is."""

import hashlib
import logging
import re
from collections.abc import Sequence
from typing import Any

from sacrebleu.metrics import BLEU, CHRF

from transformer.data.text import fold_whitespace
from transformer.errors import UserError

log = logging.getLogger(__name__)

LABELS = {
    "sacrebleu": "sacreBLEU",
    "tokenized_bleu": "tokenized BLEU",
    "compound_split_bleu": "compound-split BLEU",
    "chrf": "chrF",
}
_RESAMPLES = 1000


def _base_language(language: str) -> str:
    return re.split("[-_]", language.lower())[0]


def _sacrebleu_metric(language: str) -> BLEU:
    try:
        return BLEU(trg_lang=_base_language(language), force=True)
    except RuntimeError:
        extra = f"sacrebleu[{_base_language(language)}]"
        raise UserError(
            f"BLEU for {language} needs its own tokenizer. Install it with: pip install '{extra}'"
        ) from None


def check_language(language: str) -> None:
    """Fails now, and not after training, if the language cannot be scored."""
    _sacrebleu_metric(language)


def sacrebleu(hypotheses: Sequence[str], references: Sequence[str], language: str) -> float:
    return _sacrebleu_metric(language).corpus_score(hypotheses, [references]).score


def moses_tokenize(lines: Sequence[str], language: str) -> list[str]:
    from sacremoses import MosesTokenizer  # Slow to import, and dev scores do without it.

    tokenizer = MosesTokenizer(_base_language(language))
    return [tokenizer.tokenize(line, return_str=True) for line in lines]


def split_compounds(lines: Sequence[str]) -> list[str]:
    """The authors' rule. Matches do not overlap, so a-b-c splits only at its first hyphen."""
    return [re.sub(r"(\S)-(\S)", r"\1 ##AT##-##AT## \2", line) for line in lines]


def references_digest(references: Sequence[str]) -> str:
    """Identifies a test set in any order, since TFDS shuffles them."""
    return hashlib.sha256("\n".join(sorted(map(fold_whitespace, references))).encode()).hexdigest()[:16]


def score(hypotheses: Sequence[str], references: Sequence[str], language: str) -> dict[str, Any]:
    """Every score of one output. The reference lengths show which tokenization was counted."""
    if len(hypotheses) != len(references):
        raise ValueError(f"{len(hypotheses)} hypotheses for {len(references)} references")
    if sum(line.endswith(" .") for line in references) > len(references) / 4:
        log.warning("the references look tokenized, so this sacreBLEU cannot be compared with published ones.")
    metric, chrf = _sacrebleu_metric(language), CHRF()
    plain = metric.corpus_score(hypotheses, [references], n_bootstrap=_RESAMPLES)
    scores = {
        "sentences": len(references),
        "references_digest": references_digest(references),
        "blank_outputs": sum(not h.strip() and bool(r.strip()) for h, r in zip(hypotheses, references, strict=True)),
        "sacrebleu": plain.score,
        "sacrebleu_interval": float(plain._ci),  # Half of a 95% bootstrap interval.
        "sacrebleu_signature": str(metric.get_signature()),
        "sacrebleu_reference_length": plain.ref_len,
        "length_ratio": plain.ratio,
        "chrf": chrf.corpus_score(hypotheses, [references]).score,
        "chrf_signature": str(chrf.get_signature()),
    }
    tokenized = moses_tokenize(hypotheses, language), moses_tokenize(references, language)
    multi_bleu = BLEU(tokenize="none", smooth_method="none", force=True)  # As Moses's multi-bleu.perl counts.
    for name, (ours, theirs) in (
        ("tokenized_bleu", tokenized),
        ("compound_split_bleu", map(split_compounds, tokenized)),
    ):
        result = multi_bleu.corpus_score(ours, [theirs])
        scores |= {name: result.score, f"{name}_reference_length": result.ref_len}
    return scores


def paired_test(
    hypotheses: Sequence[str], baseline: Sequence[str], references: Sequence[str], language: str
) -> dict[str, float]:
    """sacreBLEU's paired bootstrap (Koehn 2004)."""
    from sacrebleu.significance import PairedTest

    systems, metrics = [("baseline", baseline), ("ours", hypotheses)], {"BLEU": _sacrebleu_metric(language)}
    results: Any = PairedTest(systems, metrics, [references], test_type="bs", n_samples=_RESAMPLES)()[1]
    theirs, ours = results["BLEU"]
    # sacreBLEU counts only strictly larger differences, which would call two equal scores significant.
    return {"baseline_sacrebleu": theirs.score, "p_value": 1.0 if ours.score == theirs.score else ours.p_value}
