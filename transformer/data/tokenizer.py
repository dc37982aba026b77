"""Section 5.1: byte-pair encoding, with one vocabulary for both languages."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Sequence

import sentencepiece

from transformer.data.text import fold_whitespace
from transformer.errors import UserError

PAD, START, END, UNKNOWN = range(4)


class Tokenizer:
    """A SentencePiece model. Text comes back as it went in, but for runs of whitespace."""

    def __init__(self, model: bytes) -> None:
        self.model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.pieces: list[str] = self._processor.id_to_piece(list(range(len(self._processor))))

    @classmethod
    def train(cls, sentences: Iterable[str], vocab_size: int) -> "Tokenizer":
        model = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=map(fold_whitespace, sentences),
                model_writer=model,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                normalization_rule_name="identity",  # The default turns m² into m2.
                byte_fallback=True,
                character_coverage=0.9999,
                max_sentence_length=2**15,
                pad_id=PAD,
                bos_id=START,
                eos_id=END,
                unk_id=UNKNOWN,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
            if needed is None:
                raise UserError(f"no vocabulary can be trained on this text ({error}). Check data.train.") from None
            raise UserError(
                f"data.vocab_size={vocab_size} cannot hold this corpus's characters. Set it to {needed[1]} or more."
            ) from None
        return cls(model.getvalue())

    def __len__(self) -> int:
        return len(self.pieces)

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Token ids, without the start and end tokens."""
        return self._processor.encode([fold_whitespace(line) for line in lines], num_threads=os.cpu_count() or 1)

    def decode(self, tokens: Sequence[int]) -> str:
        return fold_whitespace(self._processor.decode(list(tokens)))

    def never_written(self) -> list[int]:
        """The tokens that a search must not emit: the special ones but the end, NUL and line breaks."""
        return [PAD, START, UNKNOWN] + [self.pieces.index(f"<0x{byte:02X}>") for byte in b"\0\n\v\f\r\x1c\x1d\x1e"]

    def digest(self) -> str:
        """Identifies the vocabulary, whichever version of SentencePiece stored it."""
        return hashlib.sha256("\n".join(self.pieces).encode()).hexdigest()
