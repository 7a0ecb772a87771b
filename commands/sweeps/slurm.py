"""`slurm`: write a sweep as a job array script and print its path. Each task runs one trial, across requeues."""

import logging
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from commands.sweeps.job_script import render_agent_selector, render_grid_selector, render_job_script
from commands.sweeps.plan import SweepPlan
from commands.sweeps.submissions import get_active_task_keys, submit_array
from commands.sweeps.sweep_config import SweepConfig
from xprops.errors import XPropsError
from xprops.storage import write_text

log = logging.getLogger(__name__)

MEMORY_PER_RANK_GB = 32  # each rank loads the backbone on the host: 7B parameters are 28 GB in float32


def run_slurm(arguments: Sequence[str]) -> None:
    """Run the `slurm` command with the given command-line arguments."""
    options, fit_arguments = _build_parser().parse_known_args(arguments)
    options.ranks = options.ranks or options.gpus or 1
    device_arguments = [f"--trainer.devices={options.ranks}", f"--trainer.num_nodes={options.nodes}"]
    sweep = SweepConfig.from_file(options.file)
    plan = SweepPlan.from_arguments(sweep.name, [*sweep.arguments, *fit_arguments, *device_arguments])
    path_prefix = plan.slurm_prefix
    records_directory = Path(f"{path_prefix}.jobs")

    with FileLock(f"{path_prefix}.lock"):  # serializes submissions, so that no task is submitted twice
        task_keys, parameter_selector = _select_tasks(sweep, plan, options, get_active_task_keys(records_directory))
        if not task_keys:
            return
        task_count = len(task_keys)
        script = render_job_script(
            _build_sbatch_directives(options, task_count, path_prefix), parameter_selector, plan, options.requeues
        )
        script_path = Path(f"{path_prefix}.sbatch")
        write_text(script_path, script)
        print(script_path)
        if options.submit:
            job_id = submit_array(script, task_keys, records_directory)
            log.info("Submitted %d tasks as job %s. Their logs will be in %s.", task_count, job_id, path_prefix.parent)
        else:
            log.info("Wrote %d tasks. To start them, pass that file to sbatch, or add --submit.", task_count)


def _select_tasks(
    sweep: SweepConfig, plan: SweepPlan, options: Namespace, active_keys: list[str]
) -> tuple[list[str], str]:
    """Return the key of each task to submit, and the shell code that selects a task's trial parameters."""
    if options.sweep_id:
        trial_count = options.trials or (len(sweep.expand_grid()) if sweep.is_grid else sweep.run_cap)
        if not trial_count:
            raise XPropsError(f"{sweep.path} has no run_cap, so the number of trials is unbounded. Pass --trials.")
        active_count = active_keys.count(options.sweep_id)
        task_keys = [options.sweep_id] * (trial_count - active_count)
        parameter_selector = render_agent_selector(options.sweep_id)
    else:
        pending_trials = plan.get_pending_trials(sweep.expand_grid())
        parameters_by_key = {
            str(plan.get_run_directory(parameters).resolve()): parameters for parameters in pending_trials
        }
        active_count = len(parameters_by_key.keys() & active_keys)
        task_keys = [key for key in parameters_by_key if key not in active_keys][: options.trials]
        parameter_selector = render_grid_selector([parameters_by_key[key] for key in task_keys])
    if active_count:
        log.info("Skipping %d tasks that are already queued or running.", active_count)
    return task_keys, parameter_selector


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "xprops slurm", description=__doc__, epilog="Other arguments are passed to every `fit`.", allow_abbrev=False
    )
    parser.add_argument("file", help="a W&B sweep file, such as configs/sweeps/props_scan.yaml")
    parser.add_argument("--submit", action="store_true", help="submit the script with sbatch")
    parser.add_argument("--sweep_id", help="ENTITY/PROJECT/ID from `wandb sweep`; required for random and bayes sweeps")
    parser.add_argument(
        "--trials",
        type=_parse_positive_int,
        help="number of trials (default: all pending trials of a grid, or the sweep's run_cap)",
    )
    parser.add_argument("--concurrency", type=_parse_positive_int, help="maximum number of concurrent trials")
    parser.add_argument("--partition", help="Slurm partition (default: the cluster's default)")
    parser.add_argument("--account", help="Slurm account (default: the cluster's default)")
    parser.add_argument("--nodes", type=_parse_positive_int, default=1, help="nodes per trial (default: %(default)s)")
    parser.add_argument(
        "--gpus", type=_parse_non_negative_int, default=1, help="GPUs per node; 0 for CPU only (default: %(default)s)"
    )
    parser.add_argument("--ranks", type=_parse_positive_int, help="processes per node (default: one per GPU)")
    parser.add_argument("--cpus", type=_parse_positive_int, default=4, help="CPUs per process (default: %(default)s)")
    parser.add_argument(
        "--mem", help=f"memory per node, or `default` for the cluster's (default: {MEMORY_PER_RANK_GB}G per GPU rank)"
    )
    parser.add_argument(
        "--time", default="4:00:00", help="time limit per task, in sbatch's format (default: %(default)s)"
    )
    parser.add_argument(
        "--notice",
        type=_parse_positive_int,
        default=300,
        help="seconds before the time limit at which to save a checkpoint (default: %(default)s)",
    )
    parser.add_argument(
        "--requeues",
        type=_parse_non_negative_int,
        default=20,
        help="maximum number of requeues per task (default: %(default)s)",
    )
    parser.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="additional sbatch option, such as qos=long",
    )
    return parser


def _build_sbatch_directives(options: Namespace, task_count: int, path_prefix: Path) -> dict[str, object]:
    additional_options = (option.removeprefix("--").partition("=") for option in options.sbatch)
    return {
        "job-name": f"xprops-{path_prefix.name}",
        "array": f"0-{task_count - 1}" + (f"%{options.concurrency}" if options.concurrency else ""),
        "partition": options.partition,
        "account": options.account,
        "nodes": options.nodes,
        "ntasks-per-node": options.ranks,
        "gpus-per-node": options.gpus or None,
        "cpus-per-task": options.cpus,
        "mem": _get_memory_request(options),
        "time": options.time,
        "signal": f"USR1@{options.notice}",
        "requeue": True,
        "chdir": Path.cwd(),
        "output": str(path_prefix).replace("%", "%%") + "-%A_%a.log",
        "open-mode": "append",
    } | {name: value if has_value else True for name, has_value, value in additional_options}


def _get_memory_request(options: Namespace) -> str | None:
    """Return the value of sbatch's --mem, or None to omit it."""
    if options.mem:
        return None if options.mem == "default" else options.mem
    # sbatch rejects --mem together with --mem-per-cpu or --mem-per-gpu.
    if not options.gpus or any(option.removeprefix("--").startswith("mem-per-") for option in options.sbatch):
        return None
    return f"{MEMORY_PER_RANK_GB * options.ranks}G"


def _parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"expected a non-negative integer, got {text!r}")
    return int(text)


def _parse_positive_int(text: str) -> int:
    if _parse_non_negative_int(text) == 0:
        raise ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)
