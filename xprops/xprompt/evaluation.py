"""The evaluator of X-Prompt and its baselines: ID and OOD likelihood, their controls, and attribution."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Literal

import torch

from xprops.metrics.likelihood import compute_likelihood_metrics
from xprops.protocols import RecordResult
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt.prompt_builder import PromptBuilder, sample_distractor_authors
from xprops.xprompt.prompts import Prompt
from xprops.xprompt.words import remove_kv_prefixes

type Distribution = Literal["id", "ood"]
type Control = Literal["no_prompt", "other_word", "embedding_only"] | None

DISTRIBUTIONS: tuple[Distribution, ...] = ("id", "ood")
CONTROLS: tuple[Control, ...] = (None, "no_prompt", "other_word", "embedding_only")


@dataclass
class XPromptEvaluator:
    """Evaluates the texts of one split.

    Args:
        prompt_builder: Builds the prompts, and provides the model.
        authors: The corpus's authors.
        split: "validation" or "test", which selects the OOD template.
        attribution_candidates: The maximum number of candidate words for a text's attribution.
        include_controls: Also compute the controls and attribution, which checkpoint selection does not use.
    """

    prompt_builder: PromptBuilder
    authors: list[str]
    split: str
    attribution_candidates: int
    include_controls: bool

    def evaluate_texts(self, texts: Sequence[Text]) -> list[RecordResult]:
        """Score each text under every prompt variant, and return one result per text."""
        rows = [{**text.output_fields, "keyword": text.keyword} for text in texts]
        results = [RecordResult(row=row, scores={}) for row in rows]
        for variant_name, (distribution, control) in self._variants.items():
            all_prompts = [self._build_prompt(text, distribution, control) for text in texts]
            prompt_by_index = {index: prompt for index, prompt in enumerate(all_prompts) if prompt is not None}
            if not prompt_by_index:
                continue
            scores = self.prompt_builder.model.score_texts(
                list(prompt_by_index.values()), [texts[index] for index in prompt_by_index]
            )
            perplexities = (scores.nll / scores.num_tokens).exp().tolist()
            for index, score_values, perplexity in zip(
                prompt_by_index, torch.stack(scores, 1).tolist(), perplexities, strict=True
            ):
                results[index]["scores"][variant_name] = score_values
                rows[index][f"{variant_name}/ppl"] = perplexity
        if self._candidate_count > 1:
            for row, author in zip(rows, self._predict_authors(texts), strict=True):
                row["attributed_to"] = author
        return results

    def compute_metrics(self, texts: Sequence[Text], results: Sequence[RecordResult]) -> dict[str, float]:
        """Aggregate `results`, which `evaluate_texts` returned for `texts`."""
        metrics: dict[str, float] = {}
        for variant_name in self._variants:
            likelihood_metrics = compute_likelihood_metrics(
                [text.author for text in texts], [result["scores"].get(variant_name) for result in results]
            )
            metrics |= {f"{variant_name}/{key}": value for key, value in likelihood_metrics.items()}
        metrics["ood/texts"] = sum("ood" in result["scores"] for result in results)
        if self.split == "validation":
            perplexity = metrics.get("ood/ppl", metrics["id/ppl"])
            metrics["loss"] = float(torch.tensor(perplexity, dtype=torch.float64).log())
        if self._candidate_count > 1:
            rows = [result["row"] for result in results if result["row"]]
            metrics["attribution/accuracy"] = 100 * fmean(row["attributed_to"] == row["author"] for row in rows)
            metrics["attribution/candidates"] = self._candidate_count
        return metrics

    def generate_texts(self, texts: Sequence[Text]) -> list[str]:
        """Generate a new text by each text's author, about its keyword if it has one."""
        model = self.prompt_builder.model
        prompts = [
            self._build_prompt(text, "ood", None) or self.prompt_builder.build_id_prompt(text, text.author)
            for text in texts
        ]
        prompts = [model.build_reply_prompt(prompt, text) for prompt, text in zip(prompts, texts, strict=True)]
        return model.generate_from_prompts(prompts, [derive_seed(text.identity_key) for text in texts], model.decoding)

    @property
    def _variants(self) -> dict[str, tuple[Distribution, Control]]:
        """The prompt variants to score, by metric name."""
        controls = CONTROLS if self.include_controls else (None,)
        return {
            f"{distribution}/{control}" if control else distribution: (distribution, control)
            for distribution, control in product(DISTRIBUTIONS, controls)
        }

    @property
    def _has_words(self) -> bool:
        return bool(self.prompt_builder.model.words.row_ranges)

    @property
    def _candidate_count(self) -> int:
        return min(self.attribution_candidates, len(self.authors)) if self.include_controls and self._has_words else 0

    def _build_prompt(self, text: Text, distribution: Distribution, control: Control) -> Prompt | None:
        """Return the text's prompt for this variant, or None if the text is excluded from it."""
        if distribution == "ood" and text.keyword is None:
            return None
        if control == "no_prompt":
            return self.prompt_builder.build_control_prompt(text.keyword if distribution == "ood" else None)
        if control == "embedding_only":
            prompt = self._build_prompt(text, distribution, None)
            if prompt is None or not self.prompt_builder.model.words.prefix_ranges:
                return None
            return remove_kv_prefixes(prompt)
        author = text.author
        if control == "other_word":
            if not self._has_words or len(self.authors) < 2:
                return None
            (author,) = sample_distractor_authors(text, self.authors, 1)
        if distribution == "id":
            return self.prompt_builder.build_id_prompt(text, author)
        return self.prompt_builder.build_ood_prompt(text, author, self.split)

    def _predict_authors(self, texts: Sequence[Text]) -> list[str]:
        model = self.prompt_builder.model
        # The true author comes last, so a tie never counts as correct.
        candidate_lists = [
            [*sample_distractor_authors(text, self.authors, self.attribution_candidates - 1), text.author]
            for text in texts
        ]
        prompts = [
            model.build_attribution_prompt(model.authors[author]) for authors in candidate_lists for author in authors
        ]
        repeated_texts = [text for text, authors in zip(texts, candidate_lists, strict=True) for _ in authors]
        best_indices = model.score_texts(prompts, repeated_texts).nll.view(len(texts), -1).argmin(1).tolist()
        return [authors[index] for authors, index in zip(candidate_lists, best_indices, strict=True)]
