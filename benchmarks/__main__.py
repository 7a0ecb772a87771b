"""Time xprops and its baselines on the same workloads, and report the medians."""

import json
import logging
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.cases import ALL_BENCHMARKS, BENCHMARKS, QUALITY_BENCHMARKS
from benchmarks.process import call_in_subprocess
from benchmarks.runner import BenchmarkRunner
from benchmarks.time_to_quality import measure_time_to_quality
from commands.cli.console import print_table
from xprops.errors import XPropsError, format_list

log = logging.getLogger("benchmarks")

EXAMPLE_COUNT_MULTIPLE = 8
TABLE_COLUMNS = ("vs_default", "vs_tuned", "memory_ratio", "share_of_peak", "peer")


def parse_arguments() -> Namespace:
    parser = ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"cases to run (default: {format_list(BENCHMARKS)}; also {format_list(QUALITY_BENCHMARKS)})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of the table")
    parser.add_argument("--texts", default="sotu", help="the style corpus (default: %(default)s)")
    parser.add_argument("--articles", default="EdinburghNLP/xsum", help="the XSum corpus (default: %(default)s)")
    model_group = parser.add_mutually_exclusive_group()
    model_group.add_argument("--model", help="the backbone for the named cases")
    model_group.add_argument("--shape", help="use random weights: opt-6.7b, bart-large, or the path of a config.json")
    parser.add_argument("--device", help="the torch device (default: a GPU, if available)")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16"], help="default: as xprops resolves it; float32 in beam_search"
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of the example count per iteration")
    parser.add_argument("--rounds", type=int, default=3, help="timed iterations of xprops and the tuned baseline")
    parser.add_argument(
        "--tune",
        action="store_true",
        help="search the tuned baseline's options; implied by --model, --shape, --dtype or a device other than the CPU",
    )
    arguments = parser.parse_args()

    unknown_names = set(arguments.names) - set(ALL_BENCHMARKS)
    if unknown_names:
        parser.error(f"unknown benchmark case {format_list(unknown_names)}; choose from {format_list(ALL_BENCHMARKS)}")
    if arguments.rounds < 1:
        parser.error(f"--rounds must be >= 1, got {arguments.rounds}")
    if arguments.scale <= 0:
        parser.error(f"--scale must be > 0, got {arguments.scale}")
    has_single_architecture = len({ALL_BENCHMARKS[name].is_causal for name in arguments.names}) == 1
    if (arguments.model or arguments.shape) and not has_single_architecture:
        parser.error(
            "--model and --shape require case names of one architecture: props_* and beam_search for an"
            " encoder-decoder model, or any other cases for a causal model"
        )
    return arguments


def run_benchmark(case_name: str, arguments: Namespace, temporary_directory: Path) -> dict[str, Any]:
    """Verify, tune and time one benchmark case, and return its metrics."""
    case = ALL_BENCHMARKS[case_name]
    corpus = arguments.texts if case.is_causal else arguments.articles
    log.info("Running %s on %s.", case_name, corpus)

    model_name = arguments.model or case.model_name
    if arguments.shape:
        model_name = str(temporary_directory / "model")
        if not Path(model_name).exists():
            call_in_subprocess(
                "random_model.save_random_model",
                shape=arguments.shape,
                corpus=corpus,
                output_directory=model_name,
                device=arguments.device,
            )
    device_config = call_in_subprocess(
        "hardware.resolve_device_and_dtype",
        model_name=model_name,
        device=arguments.device,
        dtype=arguments.dtype or case.dtype,
    )
    example_group_count = max(1, round(case.example_count * arguments.scale / EXAMPLE_COUNT_MULTIPLE))
    job_config = device_config | {
        "model_name": model_name,
        "corpus": corpus,
        "example_count": EXAMPLE_COUNT_MULTIPLE * example_group_count,
        "directory": str(temporary_directory),
    }

    if case_name in QUALITY_BENCHMARKS:
        metrics = measure_time_to_quality(
            job_config | {"directory": str(temporary_directory / case_name)}, is_causal=case.is_causal
        )
    else:
        runner = BenchmarkRunner(case_name, job_config)
        runner.verify_outputs()
        if arguments.tune or model_name != case.model_name or arguments.dtype or device_config["device"] != "cpu":
            runner.tune_baseline()
        metrics = runner.measure_implementations(arguments.rounds)
    if arguments.shape:
        metrics["model"] = f"{arguments.shape}, random"
    log.info(
        "%s: %.2fx the default baseline, %.2fx the tuned baseline.",
        case_name,
        metrics["vs_default"],
        metrics["vs_tuned"],
    )
    return metrics


def main() -> None:
    arguments = parse_arguments()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    case_names = arguments.names or list(BENCHMARKS)
    metrics_by_case = {}
    with TemporaryDirectory() as temporary_directory:
        for case_name in case_names:
            try:
                metrics_by_case[case_name] = run_benchmark(case_name, arguments, Path(temporary_directory))
            except XPropsError as error:  # the remaining cases still run
                log.error("Error in %s: %s", case_name, error)
    if arguments.json:
        print(json.dumps(metrics_by_case, indent=2))
    else:
        rows = (
            [case_name, *(metrics.get(key, "") for key in TABLE_COLUMNS)]
            for case_name, metrics in metrics_by_case.items()
        )
        print_table(["", *TABLE_COLUMNS], rows)
    sys.exit(0 if metrics_by_case.keys() == set(case_names) else 1)


main()
