"""Run directories, their identity, and the trainer and loggers of a run."""
