"""Generation, labeling and aggregation of open-ended samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from xprops.backbone.decoding import DecodingConfig
from xprops.grouping import group_by
from xprops.metrics.style import Classifier
from xprops.open_ended.judges import Judge, build_judge_prompt
from xprops.open_ended.quality import FluencyScorer, compute_overlap, compute_repetition, detect_copies
from xprops.records import Text
from xprops.seeding import derive_seed
from xprops.xprompt.model import XPrompt
from xprops.xprompt.retrieval import ExampleRetriever

DEFAULT_INSTRUCTIONS_PATH = Path(__file__).with_name("instructions.txt")


@dataclass
class OpenEndedSample:
    """A generated text and its labels.

    Args:
        run: The name of the run that generated the text.
        author: The author whose style was requested.
        instruction: The requested content.
        text: The generated text.
        content: Whether the judge found that the text follows `instruction`.
        style: Whether the classifier predicted `author`.
        mismatched: The judge's label under a different instruction, which estimates its false-positive rate.
        copied: Whether the text copies from a training text, as `detect_copies` defines it.
    """

    run: str
    author: str
    instruction: str
    text: str
    content: bool = False
    style: bool = False
    mismatched: bool = False
    copied: bool = False


def generate_samples(
    run: str,
    model: XPrompt,
    instructions: Sequence[str],
    authors: Sequence[str],
    authors_per_instruction: int,
    few_shot_examples: Mapping[str, str],
    retriever: ExampleRetriever | None = None,
) -> list[OpenEndedSample]:
    """Generate texts for each instruction, with authors assigned round-robin. Seeds do not depend on `run`."""
    requests = [
        (authors[(instruction_index * authors_per_instruction + offset) % len(authors)], instruction)
        for instruction_index, instruction in enumerate(instructions)
        for offset in range(min(authors_per_instruction, len(authors)))
    ]
    template = model.templates.instruct
    prompts = []
    for author, instruction in requests:
        examples = retriever.retrieve_examples(author, instruction) if retriever else few_shot_examples.get(author)
        prompts.append(model.render_prompt(template, author, instruction=instruction, examples=examples))
    texts = model.generate_from_prompts(prompts, [derive_seed(request) for request in requests], model.decoding)
    return [OpenEndedSample(run, *request, text) for request, text in zip(requests, texts, strict=True)]


def generate_plain_texts(model: XPrompt, text_count: int) -> list[str]:
    """Sample the frozen backbone with an empty prompt.

    These are the negative class of a one-author style classifier. They follow no instruction, so the classifier cannot
    learn to recognize the instructions' topics instead of a style.
    """
    decoding = DecodingConfig(max_tokens=model.decoding.max_tokens, top_p=0.9)  # the run's decoding may be greedy
    return model.generate_from_prompts(
        [()] * text_count, [derive_seed("plain", index) for index in range(text_count)], decoding
    )


def label_samples(samples: Sequence[OpenEndedSample], judge: Judge, classifier: Classifier) -> None:
    """Set `content`, `mismatched` and `style` of each sample in place."""
    instructions = sorted({sample.instruction for sample in samples}, key=derive_seed)
    mismatched_instructions = dict(zip(instructions, instructions[1:] + instructions[:1], strict=True))
    judgments = judge(
        [
            build_judge_prompt(instruction, sample.text)
            for sample in samples
            for instruction in (sample.instruction, mismatched_instructions[sample.instruction])
        ]
    )
    predicted_authors = classifier([sample.text for sample in samples])
    for sample, follows_instruction, follows_mismatched, predicted_author in zip(
        samples, judgments[::2], judgments[1::2], predicted_authors, strict=True
    ):
        sample.content = follows_instruction
        sample.mismatched = follows_mismatched
        sample.style = predicted_author == sample.author


def label_copies(samples: Sequence[OpenEndedSample], train_texts: Sequence[Text]) -> None:
    """Set `copied` of each sample in place."""
    copy_flags = detect_copies([sample.text for sample in samples], (text.text for text in train_texts))
    for sample, is_copied in zip(samples, copy_flags, strict=True):
        sample.copied = is_copied


def build_reference_samples(test_texts: Sequence[Text], sample_count: int) -> list[OpenEndedSample]:
    """Sample up to `sample_count` held-out texts, as a human-written baseline for the quality scores."""
    shuffled_texts = sorted(test_texts, key=lambda text: derive_seed(text.identity_key))
    return [OpenEndedSample("", text.author, "", text.text) for text in shuffled_texts[:sample_count]]


def compute_quality_scores(samples: Sequence[OpenEndedSample], scorer: FluencyScorer | None) -> dict[str, float | None]:
    """Return the scores for which lower is better. `perplexity` is None without a `scorer`."""
    texts = [sample.text for sample in samples]
    samples_by_author = group_by(samples, lambda sample: sample.author).values()
    return {
        "perplexity": scorer.compute_perplexity(texts) if scorer else None,
        "repetition": compute_repetition(texts),
        "overlap": fmean(compute_overlap([sample.text for sample in group]) for group in samples_by_author),
        "copied": fmean(sample.copied for sample in samples),
    }


def aggregate_scores(
    samples: Sequence[OpenEndedSample], scorer: FluencyScorer | None = None
) -> dict[str, dict[str, float | None]]:
    """Return metrics by run, from 0 to 1 as in the paper. `overall` requires both content and style to be correct."""
    return {
        run: {
            "content": fmean(sample.content for sample in run_samples),
            "style": fmean(sample.style for sample in run_samples),
            "overall": fmean(sample.content and sample.style for sample in run_samples),
            "content_if_mismatched": fmean(sample.mismatched for sample in run_samples),
            **compute_quality_scores(run_samples, scorer),
        }
        for run, run_samples in group_by(samples, lambda sample: sample.run).items()
    }
