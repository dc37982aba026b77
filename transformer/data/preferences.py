"""A step's preferences, as the pairs that a model reads."""

import numpy as np

from transformer.batch import END, Batch
from transformer.data.batches import Content
from transformer.data.store import TokenStore


class PreferenceContent(Content):
    """In each row, a chosen pair is followed by its rejected one."""

    @classmethod
    def of(cls, content: Content) -> "PreferenceContent":
        """`content` has both outputs in one target, so that they are packed into one row."""
        is_real, pairs = content.pairs >= 0, []
        for index in content.pairs[is_real]:
            source, outputs = (content.store.side(index, side).tolist() for side in (0, 1))
            end = outputs.index(END)
            pairs += [(source, outputs[:end]), (source, outputs[end + 1 :])]
        rows = np.where(is_real.repeat(2, axis=1), 0, -1)
        rows[rows == 0] = np.arange(len(pairs))
        shape = content.shape._replace(source_length=2 * content.shape.source_length)
        return cls(TokenStore.of(pairs), rows, shape, content.corpus_tokens)

    def batch(self, rows: np.ndarray) -> Batch:
        """The step takes its mean over all tokens, and this one should be over the preferences."""
        batch = super().batch(rows)
        return batch._replace(weights=batch.weights * np.float32(self.store.target_tokens() / (len(self.store) / 2)))
