"""Scores a run, or a file of translations. See --help."""

from transformer.cli.main import main

if __name__ == "__main__":
    main("eval")
