"""Zero-shot style transfer (X-Prompt, section 3.2): an imaginary word in a rewriting prompt unseen in training."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, cast

from lightning_modules.xprompt import XPromptModule
from xprops.metrics.aggregation import STATISTICS_FIELD, aggregate_statistics
from xprops.metrics.style import Classifier, NgramStyleClassifier, PretrainedStyleClassifier, compute_accuracy
from xprops.protocols import RecordResult, TransferDataModuleProtocol
from xprops.records import RewritePair, Text
from xprops.xprompt.rewriting.guidance import RewriteGuidance
from xprops.xprompt.transfer import compute_transfer_statistics, label_by_style, rewrite_texts


class TransferModule(XPromptModule):
    def __init__(
        self,
        classifier: str | None = None,
        classifier_label: str | None = None,
        rewrite_beams: int = 5,
        rewrite_guidance_scale: float = RewriteGuidance.guidance_scale,
        rewrite_style_weight: float = RewriteGuidance.style_weight,
        **kwargs: Any,
    ) -> None:
        """Learns an imaginary word from texts in the target style, then rewrites with it.

        Args:
            classifier: A text-classification model that predicts the style. Null fits an n-gram classifier instead.
            classifier_label: That model's label for the target style, if it is not the style's name.
            rewrite_beams: The number of beams in the search for a rewrite, if `rewrite_share` is 0.
            rewrite_guidance_scale: Otherwise, the `guidance_scale` of `rewrite_text`.
            rewrite_style_weight: Otherwise, the `style_weight` of `rewrite_text`.
        """
        super().__init__(**kwargs)
        self.classifier = classifier
        self.classifier_label = classifier_label
        self.rewrite_beams = rewrite_beams
        # BLEU measures the content that is kept, so every output is scored as generated.
        self.rewrite_guidance = RewriteGuidance(rewrite_guidance_scale, rewrite_style_weight, min_overlap=0)
        self.style_classifier: Classifier | None = None

    @property
    def datamodule(self) -> TransferDataModuleProtocol:
        return cast(TransferDataModuleProtocol, super().datamodule)

    def setup(self, stage: str) -> None:
        if self.style_classifier is None:  # before training, so that an invalid `classifier` fails early
            self.style_classifier = self._build_style_classifier()
        super().setup(stage)

    def get_init_arguments(self) -> dict[str, Any]:
        return super().get_init_arguments() | {
            "classifier": self.classifier,
            "classifier_label": self.classifier_label,
            "rewrite_beams": self.rewrite_beams,
            "rewrite_guidance_scale": self.rewrite_guidance.guidance_scale,
            "rewrite_style_weight": self.rewrite_guidance.style_weight,
        }

    def evaluate_records(self, records: Sequence[Text]) -> list[RecordResult]:
        if self.trainer.predicting:
            results = [RecordResult(row=None, scores={}) for _ in records]
        else:
            results = super().evaluate_records(records)
        if self.is_fit_validation:
            return results
        pairs = [self._pairs_by_reference[text.text] for text in records]
        sources = [pair.source for pair in pairs]
        model, target_style = self.prompted_model, self.datamodule.target
        if target_style in model.rewrite_templates:
            outputs = model.rewrite_text(sources, word=model.authors[target_style], **asdict(self.rewrite_guidance))
        else:
            outputs = rewrite_texts(model, target_style, sources, self.rewrite_beams)
        for result, pair, output in zip(results, pairs, outputs, strict=True):
            result["row"] = {"source": pair.source, "references": list(pair.references), "prediction": output}
        return results

    def compute_metrics(self, records: Sequence[Text], results: Sequence[RecordResult]) -> dict[str, float]:
        metrics = super().compute_metrics(records, results)
        if self.is_fit_validation:
            return metrics
        assert self.style_classifier is not None
        source_style, target_style = self.datamodule.source, self.datamodule.target
        pairs = [self._pairs_by_reference[text.text] for text in records]
        rows = [result["row"] for result in results if result["row"]]
        statistics, no_edit_statistics = (
            compute_transfer_statistics([row[field] for row in rows], pairs, self.style_classifier, target_style)
            for field in ("prediction", "source")
        )
        for row, example_statistics in zip(rows, statistics, strict=True):
            row[STATISTICS_FIELD] = example_statistics
        metrics |= aggregate_statistics(statistics)
        metrics |= {f"no_edit/{name}": value for name, value in aggregate_statistics(no_edit_statistics).items()}
        labeled_texts = label_by_style(pairs, source_style, target_style)
        return metrics | {"classifier/accuracy": compute_accuracy(self.style_classifier, labeled_texts)}

    @cached_property
    def _pairs_by_reference(self) -> dict[str, RewritePair]:
        """The validation and test pairs, keyed by their first reference, which is the text of the matching record."""
        rewrites = self.datamodule.rewrites
        return {pair.references[0]: pair for split in ("validation", "test") for pair in rewrites[split]}

    def _build_style_classifier(self) -> Classifier:
        source_style, target_style = self.datamodule.source, self.datamodule.target
        if self.classifier:
            return PretrainedStyleClassifier(
                self.classifier, self.classifier_label or target_style, source_style, target_style
            )
        return NgramStyleClassifier(label_by_style(self.datamodule.rewrites["train"], source_style, target_style))
