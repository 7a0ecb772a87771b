"""Runs one benchmark case: verifies the outputs, tunes the baseline, and times the implementations round-robin."""

import logging
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from statistics import median
from typing import Any

from benchmarks.cases import BENCHMARKS
from benchmarks.process import REPOSITORY_ROOT, JsonObject, call_in_subprocess, start_worker
from xprops.errors import XPropsError

log = logging.getLogger(__name__)

IMPLEMENTATIONS = ("ours", "default", "tuned")  # xprops and the two baselines; these are keys of the JSON output
ADAPTERS_PYTHON_EXECUTABLE = REPOSITORY_ROOT / ".venv-adapters" / "bin" / "python"
VERIFICATION_EXAMPLE_COUNT = 8
RELATIVE_TOLERANCE = 1e-3


class BenchmarkRunner:
    """Compares xprops with the default and the tuned baseline of one case.

    Args:
        name: A key of `BENCHMARKS`.
        job_config: The fields of `Job`, except `is_verification` and `workload`.
    """

    def __init__(self, name: str, job_config: dict[str, Any]) -> None:
        self.name = name
        self.job_config = job_config
        self.case = BENCHMARKS[name]
        self.is_cpu = job_config["device"] == "cpu"
        self.search_space = self.case.cpu_search_space if self.is_cpu else self.case.gpu_search_space
        self.tuned_options = {option: values[0] for option, values in self.search_space.items()}
        self.uses_adapters = name == "props_train" and ADAPTERS_PYTHON_EXECUTABLE.exists()
        self.timed_job = self._build_job(is_verification=False)

    def verify_outputs(self) -> None:
        """Raise XPropsError unless all implementations produce matching outputs in float32."""
        job = self._build_job(is_verification=True, dtype="float32", example_count=VERIFICATION_EXAMPLE_COUNT)
        outputs: dict[str, list[str | float]] = {}
        for implementation in IMPLEMENTATIONS:
            outputs[implementation] = []
            with self._start_worker(implementation, job, self.tuned_options | {"compiled": None}) as run_iteration:
                for _ in range(self.case.verification_iterations):
                    outputs[implementation] += run_iteration()["outputs"]
            if not outputs_match(outputs["ours"], outputs[implementation]):
                raise XPropsError(
                    f"The outputs of xprops and of the {implementation} baseline differ in {self.name}: {outputs}"
                )

    def tune_baseline(self) -> None:
        """Update `tuned_options` by coordinate descent on the baseline's duration."""
        best_seconds = self._time_options(self.tuned_options)
        for option, values in self.search_space.items():
            for value in values[1:]:
                candidate_options = self.tuned_options | {option: value}
                seconds = self._time_options(candidate_options)
                if seconds < best_seconds:
                    best_seconds = seconds
                    self.tuned_options = candidate_options

    def measure_implementations(self, round_count: int) -> dict[str, Any]:
        """Time the implementations, and return the case's entry of the JSON output."""
        responses: dict[str, list[JsonObject]] = {implementation: [] for implementation in IMPLEMENTATIONS}
        with ExitStack() as exit_stack:
            iteration_functions = {
                implementation: exit_stack.enter_context(
                    self._start_worker(implementation, self.timed_job, self.tuned_options)
                )
                for implementation in IMPLEMENTATIONS
            }
            for implementation in ("ours", "tuned"):  # warm up compilers and kernel caches
                iteration_functions[implementation]()
            responses["default"].append(iteration_functions["default"]())  # once, since it takes most of the time
            for _ in range(round_count):
                for implementation in ("ours", "tuned"):
                    responses[implementation].append(iteration_functions[implementation]())
        return self._compute_metrics(responses)

    def _compute_metrics(self, responses: dict[str, list[JsonObject]]) -> dict[str, Any]:
        all_seconds = {name: [response["seconds"] for response in responses[name]] for name in IMPLEMENTATIONS}
        median_seconds = {name: median(all_seconds[name]) for name in IMPLEMENTATIONS}
        last_responses = {name: responses[name][-1] for name in IMPLEMENTATIONS}
        memory_gb = {name: last_responses[name]["memory_bytes"] / 1e9 for name in IMPLEMENTATIONS}
        metrics = {
            "vs_default": median_seconds["default"] / median_seconds["ours"],
            "vs_tuned": median_seconds["tuned"] / median_seconds["ours"],
            "memory_ratio": memory_gb["ours"] / memory_gb["default"],
            "seconds": median_seconds,
            "all_seconds": all_seconds,
            "memory_gb": memory_gb,
            "peer": "adapters" if self.uses_adapters else self.timed_job["workload"]["baseline_name"],
            "tuned_options": self.tuned_options,
            "model": self.timed_job["model_name"],
            "dtype": self.timed_job["dtype"],
            "device": self.timed_job["device"],
            "corpus": self.timed_job["corpus"],
            "examples": self.timed_job["example_count"],
        }
        flop_count = last_responses["ours"].get("flop_count")
        if flop_count:
            peak_flops = call_in_subprocess("hardware.measure_peak_flops", self.timed_job)
            metrics["peak_gflops"] = peak_flops / 1e9
            metrics["share_of_peak"] = flop_count / median_seconds["ours"] / peak_flops
        # Report output lengths: rounding errors and prefixes change the generated texts, and thus the compute cost.
        if isinstance(last_responses["ours"]["outputs"][0], str):
            metrics["characters"] = {name: sum(map(len, last_responses[name]["outputs"])) for name in IMPLEMENTATIONS}
        return metrics

    def _build_job(self, *, is_verification: bool, **overrides: Any) -> dict[str, Any]:
        job_type = "verification" if is_verification else "timing"
        directory = f"{self.job_config['directory']}/{self.name}-{job_type}"
        job = self.job_config | overrides | {"is_verification": is_verification, "directory": directory}
        return job | {"workload": call_in_subprocess(self.case.workload_function, job)}

    def _start_worker(
        self, implementation: str, job: JsonObject, tuned_options: JsonObject
    ) -> AbstractContextManager[Callable[[], Any]]:
        request = {"job": job, "is_timed": True, "kwargs": tuned_options if implementation == "tuned" else {}}
        if implementation == "ours":
            return start_worker(request | {"function": self.case.xprops_function}, implementation)
        python_executable = str(ADAPTERS_PYTHON_EXECUTABLE) if self.uses_adapters else sys.executable
        return start_worker(request | {"function": self.case.baseline_function}, implementation, python_executable)

    def _time_options(self, options: JsonObject) -> float:
        """Return the baseline's seconds per iteration with `options`, or infinity if it fails."""
        requires_warmup = options["compiled"] or not self.is_cpu
        try:
            with self._start_worker("tuned", self.timed_job, options) as run_iteration:
                seconds = min(run_iteration()["seconds"] for _ in range(2 if requires_warmup else 1))
        except XPropsError as error:  # out of memory, or no compiler is installed
            last_line = str(error).strip().rpartition("\n")[2]
            log.info("%s: the baseline fails with %s: %s", self.name, options, last_line)
            return math.inf
        log.info("%s: the baseline takes %.2f s with %s", self.name, seconds, options)
        return seconds


def outputs_match(expected_outputs: Sequence[Any], actual_outputs: Sequence[Any]) -> bool:
    """Return whether all strings are equal and all floats are within `RELATIVE_TOLERANCE`."""
    return all(
        expected == actual if isinstance(expected, str) else math.isclose(expected, actual, rel_tol=RELATIVE_TOLERANCE)
        for expected, actual in zip(expected_outputs, actual_outputs, strict=True)
    )
