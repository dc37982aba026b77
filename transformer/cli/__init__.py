"""Flags, messages and exit codes. No logic."""
