"""Prepares the data, trains, averages checkpoints and scores the test set. See --help."""

from transformer.cli.main import main

if __name__ == "__main__":
    main("train")
