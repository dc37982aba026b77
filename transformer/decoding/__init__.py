"""Section 6.1: searches over a step function, and `Translator`, which takes text and gives text."""
