"""The benchmark cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type SearchSpace = Mapping[str, Sequence[Any]]

CAUSAL_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M"
SEQ2SEQ_MODEL_NAME = "facebook/bart-base"


@dataclass(frozen=True, kw_only=True)
class BenchmarkCase:
    """A backbone, and the number of examples per iteration or in the training split."""

    model_name: str
    example_count: int
    dtype: str = "auto"

    @property
    def is_causal(self) -> bool:
        return self.model_name == CAUSAL_MODEL_NAME


@dataclass(frozen=True, kw_only=True)
class ThroughputCase(BenchmarkCase):
    """A workload and its two entry points. Functions are given as dotted paths, relative to this package.

    Attributes:
        cpu_search_space: For each field of `BaselineOptions`, the values that `--tune` tries. The first value is the
            default: it was the fastest of those tried on a processor with AVX512.
        gpu_search_space: Like `cpu_search_space`, for devices other than the CPU.
        verification_iterations: The number of iterations whose outputs are compared.
    """

    workload_function: str
    xprops_function: str
    baseline_function: str
    cpu_search_space: SearchSpace
    gpu_search_space: SearchSpace
    verification_iterations: int = 1


def build_search_space(
    batch_sizes: Sequence[int], default_attention: str, compile_scopes: Sequence[str | None], **kwargs: Sequence[Any]
) -> SearchSpace:
    attention_implementations = [default_attention, "sdpa" if default_attention == "eager" else "eager"]
    return {
        "optimized": [True],
        "compiled": compile_scopes,
        "attention": attention_implementations,
        "batch_size": batch_sizes,
        **kwargs,
    }


BENCHMARKS = {
    "xprompt_train": ThroughputCase(
        workload_function="workloads.build_xprompt_train_workload",
        xprops_function="xprops_cases.training.run_xprompt_train",
        baseline_function="baselines.trainable_tokens.run_training",
        model_name=CAUSAL_MODEL_NAME,
        example_count=128,
        cpu_search_space=build_search_space([8, 4, 16, 32], "eager", ["blocks", None]),
        gpu_search_space=build_search_space([32, 16], "sdpa", ["blocks", None]),
        verification_iterations=2,  # the second loss also verifies the gradient and the optimizer step
    ),
    "keywords": ThroughputCase(
        workload_function="workloads.build_keywords_workload",
        xprops_function="xprops_cases.inference.run_keywords",
        baseline_function="baselines.causal.run_keywords",
        model_name=CAUSAL_MODEL_NAME,
        example_count=128,
        cpu_search_space=build_search_space([32, 16, 64, 128], "sdpa", ["mlp_and_norm", None, "model"]),
        gpu_search_space=build_search_space([128, 256], "sdpa", [None, "mlp_and_norm"]),
    ),
    "k_shot": ThroughputCase(
        workload_function="workloads.build_k_shot_workload",
        xprops_function="xprops_cases.inference.run_k_shot",
        baseline_function="baselines.causal.run_k_shot",
        model_name=CAUSAL_MODEL_NAME,
        example_count=48,
        cpu_search_space=build_search_space([4, 2, 8, 24], "eager", ["mlp_and_norm", None, "model"]),
        gpu_search_space=build_search_space([16, 32], "sdpa", [None, "mlp_and_norm"]),
    ),
    "xprompt_generate": ThroughputCase(
        workload_function="workloads.build_xprompt_generate_workload",
        xprops_function="xprops_cases.inference.run_xprompt_generate",
        baseline_function="baselines.trainable_tokens.run_generation",
        model_name=CAUSAL_MODEL_NAME,
        example_count=128,
        cpu_search_space=build_search_space(
            [128, 32, 64], "eager", ["mlp_and_norm", None, "model"], cache=["static", "reused", "dynamic"]
        ),
        # On a GPU, transformers compiles the model itself when the cache is static.
        gpu_search_space=build_search_space([256, 512], "sdpa", [None], cache=["static", "dynamic"]),
    ),
    "props_train": ThroughputCase(
        workload_function="workloads.build_props_train_workload",
        xprops_function="xprops_cases.training.run_props_train",
        baseline_function="baselines.prefix_tuning.run_training",
        model_name=SEQ2SEQ_MODEL_NAME,
        example_count=32,
        cpu_search_space=build_search_space([2, 1, 4, 8], "eager", ["blocks", None]),
        gpu_search_space=build_search_space([32], "sdpa", ["blocks", None]),
    ),
    "beam_search": ThroughputCase(
        workload_function="workloads.build_beam_search_workload",
        xprops_function="xprops_cases.inference.run_beam_search",
        baseline_function="baselines.beam_search.run_beam_search",
        model_name=SEQ2SEQ_MODEL_NAME,
        example_count=16,
        cpu_search_space=build_search_space([8, 2, 4, 16], "eager", ["model", None], cache=["dynamic", "static"]),
        gpu_search_space=build_search_space([64, 32], "sdpa", [None], cache=["dynamic", "static"]),
        dtype="float32",
    ),
}
QUALITY_BENCHMARKS = {
    "xprompt_time_to_quality": BenchmarkCase(model_name=CAUSAL_MODEL_NAME, example_count=1024),
    "props_time_to_quality": BenchmarkCase(model_name=SEQ2SEQ_MODEL_NAME, example_count=512),
}
ALL_BENCHMARKS = BENCHMARKS | QUALITY_BENCHMARKS
