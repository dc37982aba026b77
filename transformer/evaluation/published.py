"""A published figure is shown only beside the same metric on the same test set."""

from typing import Any

from transformer.config import PublishedConfig

# `references_digest` of the WMT organisers' full reference files.
TEST_SETS = {
    "9f4640f335c9595e": "newstest2013 en-de",  # 3,000 lines.
    "38df3bc1d86bfe3e": "newstest2013 en-fr",
    "6e48dd147323f255": "newstest2014 en-de",  # 3,003 lines. The filtered release has 2,737 and is another set.
    "1a4be6d1303d43a7": "newstest2014 en-fr",
}


def compare(published: PublishedConfig, scores: dict[str, Any]) -> dict[str, Any]:
    """The entries that set `scores` beside the config's published result."""
    if not published.name:
        return {}
    row: dict[str, Any] = {"name": published.name, "test_set": published.test_set, "metric": published.metric}
    if TEST_SETS.get(scores["references_digest"]) == published.test_set:
        row |= {name: getattr(published, name) for name in ("bleu", "perplexity", "flops", "note")}
    return {"published": {name: value for name, value in row.items() if value}}
