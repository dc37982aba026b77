"""The run folder and its checkpoints: the only code that knows what lies where."""
