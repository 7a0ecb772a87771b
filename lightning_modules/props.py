"""PROPS and its baselines."""

import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_modules.base import PromptModule
from xprops.backbone.decoding import DecodingConfig
from xprops.base_model import ForwardPass
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport, read_export
from xprops.metrics.aggregation import STATISTICS_FIELD
from xprops.metrics.custom import compute_custom_metric
from xprops.metrics.likelihood import compute_likelihood_metrics
from xprops.metrics.meteor import WORDNET_INSTALL_HINT, has_wordnet
from xprops.metrics.text import TextMetric, compute_text_metrics
from xprops.props.method import Method
from xprops.props.model import AdaptedModel
from xprops.props.tasks import TaskDefaults, infer_task_defaults
from xprops.protocols import RecordResult
from xprops.records import Example

log = logging.getLogger(__name__)

AUXILIARY_LOSS_SAMPLE_SIZE = 32  # conditions
# The values of `select_by` that each metric provides. The default is the first value of the first metric that a run
# has: the earlier metrics also distinguish checkpoints whose outputs are short, or never match the target exactly.
SELECTABLE_METRICS = {
    "rouge": ("rougeL", "rouge1", "rouge2", "rougeLsum"),
    "bleu": ("bleu",),
    "chrf": ("chrf",),
    "meteor": ("meteor",),
    "exact_match": ("exact_match",),
}


class PropsModule(PromptModule[AdaptedModel]):
    model_class = AdaptedModel

    def __init__(
        self,
        method: Method,
        metrics: Sequence[TextMetric | Metric] = ("rouge",),
        select_by: str | None = None,
        label_smoothing: float = 0.0,
        max_source_tokens: int = 512,
        max_target_tokens: int = 128,
        decoding: DecodingConfig = DecodingConfig(max_tokens=None),  # noqa: B008 (never mutated)
        chat: bool | Literal["auto"] = False,
        system_prompt: str | None = None,
        **kwargs: Any,
    ) -> None:
        """Adapts a backbone to sequence-to-sequence tasks.

        Args:
            method: PROPS, or one of `xprops.baselines`.
            metrics: How generated text is scored. "language" is the percentage that a detector finds in the target
                language. A `torchmetrics.Metric` is called with the lists of outputs and targets, and is named after
                its class.
            select_by: The validation metric that selects the best checkpoint, such as "rouge2" or "loss". Null is the
                first of rougeL, bleu, chrf, meteor and exact_match in `metrics`. All but "loss" generate text.
            label_smoothing: The label smoothing factor of the training loss.
            max_source_tokens: Sources are truncated to this length.
            max_target_tokens: Targets are truncated to this length for the loss, but not for the metrics.
            decoding: How text is generated. It is stored in the export. A null `max_tokens` covers the longest
                training target.
            chat: Send sources through the backbone's chat template. "auto" does so if the backbone is causal and
                instruction-tuned; with `start_from`, it follows the export.
            system_prompt: The system message before each source. Requires a chat template.
        """
        super().__init__(**kwargs)
        if len(self.start_from) > 1:
            raise XPropsError(f"PROPS takes one export as model.start_from, got {len(self.start_from)}.")
        if decoding.guidance_scale != 1:
            raise XPropsError(
                f"model.decoding.guidance_scale={decoding.guidance_scale} applies to X-Prompt words only. Set it to 1."
            )
        self.methods = (method,)  # in a tuple, so that only the model registers it as a submodule
        self.decoding = decoding
        self.chat = chat
        self.system_prompt = system_prompt
        self.label_smoothing = label_smoothing
        self.max_source_tokens = max_source_tokens
        self.max_target_tokens = max_target_tokens
        self.text_metrics = [metric for metric in metrics if isinstance(metric, str)]
        self.custom_metrics = {type(metric).__name__: metric for metric in metrics if isinstance(metric, Metric)}
        if "meteor" in self.text_metrics and not has_wordnet():
            log.warning("METEOR is omitted, since WordNet is not installed; %s.", WORDNET_INSTALL_HINT)
            self.text_metrics.remove("meteor")
        self.monitor, self.mode = self._resolve_monitor(select_by)

    def _resolve_monitor(self, select_by: str | None) -> tuple[str, str]:
        """Return the metric key and the mode for a value of `select_by`."""
        mode_by_metric = {
            key: "max" for metric, keys in SELECTABLE_METRICS.items() if metric in self.text_metrics for key in keys
        }
        for metric_name, metric in self.custom_metrics.items():
            mode_by_metric[metric_name] = "min" if metric.higher_is_better is False else "max"
        mode_by_metric["loss"] = "min"
        select_by = select_by or next(iter(mode_by_metric))
        if select_by not in mode_by_metric:
            raise XPropsError(
                f"model.select_by={select_by} is not among this run's metrics ({format_list(mode_by_metric)})."
                " Select one of them, or add its metric to model.metrics."
            )
        return f"val/{select_by}", mode_by_metric[select_by]

    def build_model(self, device: torch.device) -> AdaptedModel:
        export = read_export(self.start_from[0]) if self.start_from else None
        inherited_tasks = TaskDefaults.from_config(export.config.get("tasks", [])) if export else {}
        model = self._create_model(
            inherited_tasks | infer_task_defaults(self.datamodule.splits["train"]), device, export
        )
        model.extend_generation_limit(self.datamodule.splits["train"])
        if export:
            model.initialize_from_export(export)
        return model

    def rebuild_model(self, export: ModelExport, device: torch.device) -> AdaptedModel:
        model = self._create_model(TaskDefaults.from_config(export.config["tasks"]), device, export)
        model.load_export(export)
        return model

    def _create_model(
        self, tasks: Mapping[str, TaskDefaults], device: torch.device, export: ModelExport | None
    ) -> AdaptedModel:
        (method,) = self.methods
        chat = export.config.get("chat", False) if export and self.chat == "auto" else self.chat
        model = AdaptedModel(
            self.backbone_config,
            device,
            method,
            tasks,
            self.decoding,
            self.max_source_tokens,
            self.max_target_tokens,
            chat=chat,
            system_prompt=self.system_prompt,
        )
        model.backbone.label_smoothing = self.label_smoothing
        return model

    def get_init_arguments(self) -> dict[str, Any]:
        select_by = self.monitor.removeprefix("val/")
        return super().get_init_arguments() | {
            "metrics": self.text_metrics,
            "select_by": None if select_by in self.custom_metrics else select_by,
            "label_smoothing": self.label_smoothing,
        }

    @classmethod
    def parse_init_arguments(cls, export: ModelExport) -> dict[str, Any]:
        return {
            "method": Method.from_config(export.config["method"]),
            "decoding": DecodingConfig(**export.config["decoding"]),
            "max_source_tokens": export.config["max_source_tokens"],
            "max_target_tokens": export.config["max_target_tokens"],
            "chat": export.config.get("chat", False),
            "system_prompt": export.config.get("system_prompt"),
        }

    def get_default_lr(self) -> float:
        return self.prompted_model.method.default_lr

    def get_model_statistics(self) -> dict[str, float]:
        adapted_fraction = self.prompted_model.method.share_adapted(self.prompted_model.backbone)
        return super().get_model_statistics() | {"layers_adapted": 100 * adapted_fraction}

    def prepare_forward_pass(self, records: Sequence[Example], seed: int) -> ForwardPass:
        return self.prompted_model.prepare_forward_pass(records, seed)

    def compute_auxiliary_loss(self, seed: int) -> Tensor | float:
        sampled_conditions = Random(seed).sample(
            self._conditions, min(AUXILIARY_LOSS_SAMPLE_SIZE, len(self._conditions))
        )
        return self.prompted_model.method.penalty(self.prompted_model.backbone, sampled_conditions)

    @cached_property
    def _conditions(self) -> list[str]:
        """The distinct condition texts of the training split."""
        examples = self.datamodule.splits["train"]
        return list(dict.fromkeys(text for example in examples for text in example.conditions.values() if text))

    def evaluate_records(self, records: Sequence[Example]) -> list[RecordResult]:
        results = [RecordResult(row=None, scores={}) for _ in records]
        if not self.trainer.predicting:
            for result, target_scores in zip(
                results, torch.stack(self.prompted_model(records), 1).tolist(), strict=True
            ):
                result["scores"]["target"] = target_scores
        if not (self.is_fit_validation and self.monitor == "val/loss"):
            outputs = self.prompted_model.generate_outputs(records, self.prompted_model.decoding)
            for result, example, output in zip(results, records, outputs, strict=True):
                result["row"] = {**example.output_fields, "prediction": output.text}
                result["scores"]["is_truncated"] = [output.is_truncated]
        return results

    def compute_metrics(self, records: Sequence[Example], results: Sequence[RecordResult]) -> dict[str, float]:
        tasks = [example.task for example in records]
        perplexity = compute_likelihood_metrics(tasks, [result["scores"]["target"] for result in results])["ppl"]
        metrics = {"loss": float(torch.tensor(perplexity, dtype=torch.float64).log()), "ppl": perplexity}
        rows = [result["row"] for result in results if result["row"]]
        outputs = [row["prediction"] for row in rows]
        if outputs:
            metrics["truncated_outputs"] = sum(result["scores"]["is_truncated"][0] for result in results)
            if metrics["truncated_outputs"] and not self.is_fit_validation:
                log.warning(
                    "%d of %d outputs were truncated at model.decoding.max_tokens=%d.",
                    metrics["truncated_outputs"],
                    len(outputs),
                    self.prompted_model.decoding.max_tokens,
                )
            text_metrics, statistics = compute_text_metrics(self.text_metrics, records, outputs)
            metrics |= text_metrics
            for row, example_statistics in zip(rows, statistics, strict=True):
                row[STATISTICS_FIELD] = example_statistics
            for name, metric in self.custom_metrics.items():
                metrics |= compute_custom_metric(name, metric, outputs, [example.target for example in records])
        return metrics
