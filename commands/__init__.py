"""The commands of `run.py`, one for each module."""
