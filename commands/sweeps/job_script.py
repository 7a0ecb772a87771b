"""Renders the batch script of a Slurm job array.

The script embeds its trial parameters, and sbatch stores a copy, so overwriting the file does not affect queued tasks.
"""

import json
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from commands.sweeps.plan import SweepPlan
from commands.sweeps.trial import JOB_SCRIPT_ENV_VAR, REQUEUE_FILE_ENV_VAR
from commands.sweeps.trial_parameters import TrialParameters
from xprops.errors import XPropsError

SCRIPT_TEMPLATE = """\
#!/bin/bash
{directives}

task_prefix={prefix}"-${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}"
{parameter_selector}

export SLURM_KILL_BAD_EXIT=1  # terminate all ranks when one fails
export {requeue_file}=$task_prefix.requeue
rm -f "${requeue_file}"
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" {trial_command} "$parameters" {arguments}
status=$?

# A rank that stops on USR1 creates this file, since srun's status depends on which rank exits first.
if [[ -f ${requeue_file} ]]; then
    rm -f "${requeue_file}"
    status=138
fi
# 138 is 128 + USR1: the time limit is near, and the run has saved a checkpoint.
# The restart limit stops a task that makes no progress.
if ((status == 138 && ${{SLURM_RESTART_COUNT:-0}} < {max_requeues})); then
    scontrol requeue "${{SLURM_ARRAY_JOB_ID}}_${{SLURM_ARRAY_TASK_ID}}"
fi
exit "$status"
"""

AGENT_SELECTOR_TEMPLATE = """\
# A W&B agent samples this task's parameters, and its `trial` command calls this script again with them as $1.
# They are saved to $state_file, so that a requeued task resumes the same run.
state_file=$task_prefix.state
if (($#)); then
    parameters=$1
    declare -p parameters WANDB_ENTITY WANDB_PROJECT WANDB_SWEEP_ID WANDB_RUN_ID WANDB_SWEEP_PARAM_PATH > "$state_file"
    trap 'echo $? > "$task_prefix.status"' EXIT
elif [[ -f $state_file ]]; then
    source "$state_file"
else
    export {job_script_variable}=$0 PATH={python_directory}:$PATH
    {agent_command} || exit
    # The agent exits with 0 regardless of its trial's status. No $state_file means that the sweep is complete.
    [[ -f $state_file ]] || exit 0
    status=$(cat "$task_prefix.status") || exit 1
    exit "$status"
fi"""


def render_job_script(
    directives: Mapping[str, object], parameter_selector: str, plan: SweepPlan, max_requeues: int
) -> str:
    """Return the batch script.

    Args:
        directives: sbatch options by long name. None omits the option, and True passes it as a flag.
        parameter_selector: Shell code that sets $parameters to the JSON of the task's trial.
        plan: Provides the trial command and its arguments.
        max_requeues: The maximum number of times that a task requeues itself.
    """
    directive_lines = [_format_directive(name, value) for name, value in directives.items() if value is not None]
    return SCRIPT_TEMPLATE.format(
        directives="\n".join(directive_lines),
        prefix=shlex.quote(str(plan.slurm_prefix.absolute())),
        requeue_file=REQUEUE_FILE_ENV_VAR,
        parameter_selector=parameter_selector,
        trial_command=shlex.join(plan.trial_command),
        arguments=shlex.join(plan.arguments),
        max_requeues=max_requeues,
    )


def render_grid_selector(trials: Sequence[TrialParameters]) -> str:
    """Return shell code that sets $parameters to the element of `trials` at the task's array index."""
    array_elements = "".join(f"    {shlex.quote(json.dumps(parameters))}\n" for parameters in trials)
    return f"trials=(\n{array_elements})\nparameters=${{trials[SLURM_ARRAY_TASK_ID]}}"


def render_agent_selector(sweep_id: str) -> str:
    """Return shell code that gets $parameters from a W&B agent."""
    return AGENT_SELECTOR_TEMPLATE.format(
        job_script_variable=JOB_SCRIPT_ENV_VAR,
        python_directory=shlex.quote(str(Path(sys.executable).parent)),  # the agent runs `python` from PATH
        agent_command=shlex.join([sys.executable, "-m", "wandb", "agent", "--count=1", "--", sweep_id]),
    )


def _format_directive(name: str, value: object) -> str:
    line = f"--{name}" if value is True else f"--{name}={shlex.quote(str(value))}"
    # sbatch parses quotes like a shell, except that a newline ends the directive and a backslash always escapes.
    if re.search(r"[\n\r\\]", line) or not re.fullmatch(r"[a-z][a-z-]*", name):
        raise XPropsError(
            f"Invalid sbatch directive {line!r}. Use a long option name, without newlines or backslashes."
        )
    return f"#SBATCH {line}"
