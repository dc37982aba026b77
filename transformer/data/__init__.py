"""Corpus readers, then the tokenizer, the token store and packed batches. NumPy only: no JAX."""
