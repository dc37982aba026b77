"""Speed and memory, beside the fastest peers in the same run. docs/speed.md has the commands and the figures."""
