"""Process-wide setup for every command: environment, import path, warning filters and logging."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from xprops.terminal import escape_control_characters

PACKAGES = ("xprops", "commands", "datamodules", "lightning_modules", "callbacks")
VERBOSE_LIGHTNING_LOGGERS = ("lightning.pytorch.utilities.rank_zero", "lightning.fabric.utilities.seed")
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID")

# Lightning's warnings about intended behavior.
IGNORED_WARNINGS = (
    "LightningCLI's args parameter",
    r"Found \d+ module\(s\) in eval mode",
    "The number of training batches",
    "You're resuming from a checkpoint that ended before the epoch",
    "predict returned None",
    "The `srun` command is available",
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    "Be aware that when using `ckpt_path`",
)


def configure_process() -> None:
    """Set the environment, the import path, warning filters and log levels. Call it before importing torch."""
    # Huge pages reduce the page-fault cost of large tensors.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    # The warnings concern jsonargparse 5, which Lightning does not support.
    os.environ.setdefault("JSONARGPARSE_DEPRECATION_WARNINGS", "off")
    # Make user modules in the working directory ("") importable, without shadowing installed packages.
    if "" not in sys.path:
        sys.path.append("")
    for message in IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for logger_name in VERBOSE_LIGHTNING_LOGGERS:
        logging.getLogger(logger_name).setLevel(logging.WARNING)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Write this project's log messages of level INFO and above to standard error, on rank 0 only."""
    handler = logging.StreamHandler()
    handler.addFilter(_is_rank_zero)
    handler.setFormatter(_EscapingFormatter())
    loggers = [logging.getLogger(package) for package in PACKAGES]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.propagate = False
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
            logger.propagate = True


def _is_rank_zero(record: logging.LogRecord) -> bool:
    return next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0") == "0"


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))
