"""Runs a time-to-quality case: the time until the default config reaches each PEFT method's validation loss."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from benchmarks.process import JsonObject, call_in_subprocess

log = logging.getLogger(__name__)

# The first learning rate of each method is the default baseline's.
BASELINE_LEARNING_RATES = {
    "soft_prompt": (3e-2, 1e-2, 1e-1),
    "prefix": (1e-2, 3e-2, 1e-1),
    "lora": (3e-4, 1e-3, 3e-3),
}
MIN_MEASURED_SPEEDUP = 0.2  # a slower run of xprops is stopped


def measure_time_to_quality(job_config: JsonObject, *, is_causal: bool) -> dict[str, Any]:
    """Train each baseline at each learning rate, then xprops, and return the case's entry of the JSON output.

    Args:
        job_config: The fields of `Job`, except `is_verification` and `workload`.
        is_causal: Whether to train imaginary words instead of a PROPS task.
    """
    job = {**job_config, "is_verification": False}
    job["workload"] = call_in_subprocess("xprops_cases.quality.build_quality_workload", job, is_causal=is_causal)
    runs_by_method = {
        method_name: [_train_baseline(job, method_name, lr) for lr in learning_rates]
        for method_name, learning_rates in BASELINE_LEARNING_RATES.items()
    }
    tuned_runs = {method_name: _find_best_run(runs) for method_name, runs in runs_by_method.items()}
    tuned_run = _find_best_run(list(tuned_runs.values()))
    default_run = _find_best_run([runs[0] for runs in runs_by_method.values()])

    result = call_in_subprocess(
        "xprops_cases.quality.train_until_loss",
        job | {"workload": {"is_causal": is_causal}},
        implementation="ours",
        start_time=time.time(),
        target_loss=tuned_run["loss"],
        max_seconds=tuned_run["seconds"] / MIN_MEASURED_SPEEDUP,
    )
    return {
        "vs_default": compute_speedup(result["curve"], default_run),
        "vs_tuned": compute_speedup(result["curve"], tuned_run),
        "vs_methods": {method_name: compute_speedup(result["curve"], run) for method_name, run in tuned_runs.items()},
        "memory_ratio": result["memory_bytes"] / default_run["memory_bytes"],
        "peer": f"PEFT {tuned_run['method']}",
        "baseline_runs": [run for runs in runs_by_method.values() for run in runs],
        "curve": result["curve"],
        "model": job["model_name"],
        "examples": job["example_count"],
        **{key: job[key] for key in ("dtype", "device", "corpus")},
    }


def compute_speedup(curve: Sequence[JsonObject], baseline_run: JsonObject) -> float:
    """Return the seconds of `baseline_run` divided by the seconds until `curve` reaches its loss; 0 if never."""
    seconds = next((point["seconds"] for point in curve if point["loss"] <= baseline_run["loss"]), math.inf)
    return baseline_run["seconds"] / seconds


def _train_baseline(job: JsonObject, method_name: str, lr: float) -> JsonObject:
    run = call_in_subprocess(
        "baselines.peft_methods.train_peft_method",
        job,
        implementation="tuned",
        start_time=time.time(),
        method_name=method_name,
        lr=lr,
    )
    log.info("PEFT %s at lr=%g: validation loss %.3f after %.0f s.", method_name, lr, run["loss"], run["seconds"])
    return run | {"method": method_name, "lr": lr}


def _find_best_run(runs: Sequence[JsonObject]) -> JsonObject:
    return min(runs, key=lambda run: math.inf if math.isnan(run["loss"]) else run["loss"])
