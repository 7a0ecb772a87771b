"""The entry point. A command's module is imported only when it runs, since torch and Lightning import slowly."""

import argparse
import errno
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from callbacks.signals import exit_on_stop_signals
from commands.cli.process_setup import configure_process, log_to_stderr
from commands.launch.job import supervise_ranks
from xprops.errors import XPropsError
from xprops.terminal import escape_control_characters
lazy from commands.download import run_download_command
lazy from commands.evaluate import run_predict, run_test, run_validate
lazy from commands.fit import run_fit
lazy from commands.generate import run_generate
lazy from commands.judge import run_judge
lazy from commands.keywords import run_keywords
lazy from commands.preview import run_preview
lazy from commands.push import run_push
lazy from commands.ratings import run_ratings
lazy from commands.report.command import run_report
lazy from commands.rewrite import run_rewrite
lazy from commands.serve import run_serve
lazy from commands.sweeps.local import run_sweep
lazy from commands.sweeps.slurm import run_slurm
lazy from commands.sweeps.trial import run_trial
lazy from commands.words import run_words

# Each command's help text.
COMMANDS = {
    "fit": "train, test the best checkpoint and export it; resumes an unfinished run",
    "validate": "evaluate a run on its validation split",
    "test": "evaluate a run on its test split",
    "predict": "generate a run's outputs for its test split",
    "preview": "print a JSON summary of a config's corpus; loads no model",
    "download": "download a config's models and data, so that it runs offline",
    "keywords": "select X-Prompt's keywords before training",
    "generate": "generate text with a run or an export",
    "rewrite": "rewrite drafts in the style of an imaginary word",
    "serve": "serve words and PROPS tasks through an OpenAI-compatible API",
    "words": "list, merge, rename and bake imaginary words, or attribute a text",
    "push": "upload a run's export and model card to the Hugging Face hub; private by default",
    "judge": "open-ended evaluation of X-Prompt runs, and a sheet for human ratings",
    "ratings": "compute metrics from completed rating sheets",
    "report": "compare runs: tables over seeds, and a page of plots and samples",
    "sweep": "run a sweep file's trials locally, in sequence",
    "slurm": "write or submit a sweep file as a Slurm job array",
    "trial": "fit one trial of a sweep; sweep files call it",
}
DISTRIBUTED_COMMANDS = ("fit", "validate", "test", "predict", "trial")


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser = argparse.ArgumentParser(
        description="Learn prompts, not weights. `COMMAND --help` lists a command's options.",
        epilog="commands:\n" + "\n".join(f"  {name:<10}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    command = parser.parse_args(arguments[:1]).command

    configure_process()
    with supervise_ranks() if command in DISTRIBUTED_COMMANDS else nullcontext():
        try:
            with log_to_stderr(), exit_on_stop_signals():
                _run_command(command, arguments[1:])
        except XPropsError as error:
            sys.exit(escape_control_characters(f"Error: {error}"))
        except BrokenPipeError:  # the reader, such as `head`, closed standard output
            sys.exit(1)
        except OSError as error:
            sys.exit(escape_control_characters(f"Error: {_format_os_error(error)}"))


def _run_command(command: str, arguments: Sequence[str]) -> None:
    match command:
        case "fit":
            run_fit(arguments)
        case "validate":
            run_validate(arguments)
        case "test":
            run_test(arguments)
        case "predict":
            run_predict(arguments)
        case "preview":
            run_preview(arguments)
        case "download":
            run_download_command(arguments)
        case "keywords":
            run_keywords(arguments)
        case "generate":
            run_generate(arguments)
        case "rewrite":
            run_rewrite(arguments)
        case "serve":
            run_serve(arguments)
        case "words":
            run_words(arguments)
        case "push":
            run_push(arguments)
        case "judge":
            run_judge(arguments)
        case "ratings":
            run_ratings(arguments)
        case "report":
            run_report(arguments)
        case "sweep":
            run_sweep(arguments)
        case "slurm":
            run_slurm(arguments)
        case "trial":
            run_trial(arguments)


def _format_os_error(error: OSError) -> str:
    reason = error.strerror or str(error)
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        # Writes by libraries, such as a logger's or a download's, raise this error without a file name.
        path = error.filename or "the output directory or a cache (XPROPS_CACHE, HF_HOME)"
        return f"Cannot write {path}: {reason}. Free space on that file system, and run the same command."
    if error.filename:
        return f"Cannot access {error.filename}: {reason}. Check the path and its permissions."
    return f"{reason.rstrip('.')}. Fix the cause, and run the same command."
