"""Metrics for generated text, computed by the reference libraries. No metric requires a download."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from operator import or_
from typing import Literal

lazy from py3langid.langid import MODEL_FILE, LanguageIdentifier
lazy from rouge_score.rouge_scorer import RougeScorer
lazy from rouge_score.tokenize import tokenize as tokenize_ascii
lazy from sacrebleu import BLEU, CHRF
lazy from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a
lazy from sacrebleu.tokenizers.tokenizer_zh import TokenizerZh

from xprops.grouping import group_by
from xprops.metrics.aggregation import Statistics, aggregate_statistics
from xprops.metrics.meteor import compute_meteor_statistics
from xprops.metrics.segmentation import (
    insert_sentence_breaks,
    is_non_latin,
    is_unsegmented,
    separate_characters,
    split_words,
)
from xprops.metrics.stemming import get_stemmer
from xprops.records import Example

TextMetric = Literal["exact_match", "bleu", "chrf", "rouge", "meteor", "language"]
type References = Sequence[Sequence[str]]  # one or more reference texts per output
type StatisticsFunction = Callable[[Sequence[str], References], list[Statistics]]

# An example's statistics for these metrics depend on the other examples: BLEU and ROUGE select their tokenizer by all
# references, and language accuracy requires every example's `languages`.
SUBSET_DEPENDENT_METRICS = ("bleu", "rouge", "language")
ROUGE_TYPES = ("rouge1", "rouge2", "rougeL", "rougeLsum")
# These stop words are about 25% of the words in English text. They are used for language detection because
# py3langid misclassifies short English texts that have accents.
ENGLISH_STOP_WORDS = frozenset(
    {"the", "and", "of", "to", "in", "on", "at", "by", "for", "from", "with", "that", "this", "it", "he", "she", "you"}
    | {"is", "are", "was", "were", "be", "has", "have"}
)
MIN_STOP_WORD_FRACTION = 0.12


def compute_exact_match_statistics(outputs: Sequence[str], references: References) -> list[Statistics]:
    """Return 1 for each output that equals a reference, ignoring spacing and Unicode normalization form, else 0."""
    statistics: list[Statistics] = []
    for output, targets in zip(outputs, references, strict=True):
        output_tokens = separate_characters(output).split()
        is_match = any(output_tokens == separate_characters(target).split() for target in targets)
        statistics.append({"exact_match": [int(is_match)]})
    return statistics


def compute_bleu_statistics(outputs: Sequence[str], references: References) -> list[Statistics]:
    """Return sacreBLEU's counts with its default tokenizer, or character-level for references in an unsegmented script.

    torchmetrics' version differs from sacreBLEU when there are several references.
    """
    metric = BLEU(tokenize="none", force=True)
    default_tokenizer, chinese_tokenizer = Tokenizer13a(), TokenizerZh()
    is_unsegmented_corpus = is_unsegmented(" ".join(targets[0] for targets in references))
    statistics = []
    for output, targets in zip(outputs, references, strict=True):
        if is_unsegmented_corpus or any(map(is_unsegmented, targets)):
            # The zh tokenizer separates only Han characters and CJK punctuation, not kana or Thai.
            tokenized_texts = [chinese_tokenizer(separate_characters(text)) for text in (output, *targets)]
        else:
            tokenized_texts = [default_tokenizer(text.rstrip()) for text in (output, *targets)]
        statistics.append({"bleu": _count_ngram_matches(metric, *tokenized_texts)})
    return statistics


def compute_chrf_statistics(outputs: Sequence[str], references: References) -> list[Statistics]:
    """Return the counts of sacreBLEU's default chrF: character 6-grams, beta 2, and no word n-grams."""
    metric = CHRF()
    return [
        {"chrf": _count_ngram_matches(metric, output, *targets)}
        for output, targets in zip(outputs, references, strict=True)
    ]


def _count_ngram_matches(metric: BLEU | CHRF, output: str, *targets: str) -> list[float]:
    """Pass one example at a time, since sacreBLEU stores the n-grams of all references of a call in memory."""
    (counts,) = metric._extract_corpus_statistics([output], [[target] for target in targets])
    return counts


class _EnglishTokenizer:
    """rouge-score's tokenizer with stemming, which discards every non-ASCII letter."""

    def tokenize(self, text: str) -> list[str]:
        return tokenize_ascii(text, get_stemmer())


class _UnicodeTokenizer:
    """`_EnglishTokenizer`, extended to retain non-ASCII letters."""

    def tokenize(self, text: str) -> list[str]:
        tokens: list[str] = []
        for word in split_words(text.casefold()):
            tokens += tokenize_ascii(word, get_stemmer()) if word.isascii() else [word]
        return tokens


def compute_rouge_statistics(
    outputs: Sequence[str], references: References, rouge_types: Sequence[str] = ROUGE_TYPES
) -> list[Statistics]:
    """Return F-measures against each output's best reference, with stemming. rougeLsum splits sentences."""
    english_scorer = RougeScorer(rouge_types, tokenizer=_EnglishTokenizer())
    unicode_scorer = RougeScorer(rouge_types, tokenizer=_UnicodeTokenizer())
    is_english_corpus = _is_english(references)
    statistics = []
    for output, targets in zip(outputs, references, strict=True):
        scorer = english_scorer if is_english_corpus and not any(map(is_non_latin, targets)) else unicode_scorer
        if "rougeLsum" in rouge_types:
            output, targets = insert_sentence_breaks(output), list(map(insert_sentence_breaks, targets))
        scores = scorer.score_multi(targets, output)
        statistics.append({name: [scores[name].fmeasure] for name in rouge_types})
    return statistics


def _is_english(references: References) -> bool:
    """Whether the references with non-ASCII letters, if any, are English.

    Published English scores tokenize "café" as "caf", so only rouge-score's own tokenizer reproduces them.
    """
    word_lists = (split_words(text.casefold()) for targets in references for text in targets if not text.isascii())
    words = [word for word_list in word_lists if not "".join(word_list).isascii() for word in word_list]
    return sum(word in ENGLISH_STOP_WORDS for word in words) >= MIN_STOP_WORD_FRACTION * len(words)


def compute_language_statistics(
    outputs: Sequence[str], expected_languages: Sequence[str], candidate_languages: Collection[str]
) -> list[Statistics]:
    """Return 1 for each output whose detected language, among `candidate_languages`, is as expected, else 0."""
    identifier = _load_language_identifier(frozenset(candidate_languages))
    return [
        {"right_language": [int(bool(output) and identifier.classify(output)[0] == language)]}
        for output, language in zip(outputs, expected_languages, strict=True)
    ]


def compute_text_metrics(
    metric_names: Sequence[TextMetric], examples: Sequence[Example], outputs: Sequence[str]
) -> tuple[dict[str, float], list[Statistics]]:
    """Score one output per example.

    Returns:
        Each metric overall as `NAME` and for each task as `NAME/TASK`, and each example's statistics. Language accuracy
        is omitted where an example has no `languages`.
    """
    candidate_languages = {language_code for example in examples for language_code in example.languages or ()}
    indices_by_task = group_by(range(len(examples)), lambda index: examples[index].task)
    statistics = _compute_statistics(metric_names, examples, outputs, candidate_languages)
    metrics = aggregate_statistics(statistics)
    for task, indices in indices_by_task.items():
        task_statistics = [statistics[index] for index in indices]
        if len(indices_by_task) > 1:
            task_examples, task_outputs = [examples[index] for index in indices], [outputs[index] for index in indices]
            subset_names = [name for name in metric_names if name in SUBSET_DEPENDENT_METRICS]
            overrides = _compute_statistics(subset_names, task_examples, task_outputs, candidate_languages)
            task_statistics = list(map(or_, task_statistics, overrides, strict=True))
        metrics |= {f"{name}/{task}": value for name, value in aggregate_statistics(task_statistics).items()}
    return metrics, statistics


def _compute_statistics(
    metric_names: Sequence[TextMetric],
    examples: Sequence[Example],
    outputs: Sequence[str],
    candidate_languages: Collection[str],
) -> list[Statistics]:
    function_by_name: dict[str, StatisticsFunction] = {
        "exact_match": compute_exact_match_statistics,
        "bleu": compute_bleu_statistics,
        "chrf": compute_chrf_statistics,
        "rouge": compute_rouge_statistics,
        "meteor": compute_meteor_statistics,
    }
    references = [example.references for example in examples]
    expected_languages = [example.languages[1] for example in examples if example.languages]
    statistics: list[Statistics] = [{} for _ in examples]
    for name in metric_names:
        if name != "language":
            metric_statistics = function_by_name[name](outputs, references)
        elif len(expected_languages) == len(examples):
            metric_statistics = compute_language_statistics(outputs, expected_languages, candidate_languages)
        else:
            continue
        statistics = list(map(or_, statistics, metric_statistics, strict=True))
    return statistics


@cache
def _load_language_identifier(languages: frozenset[str]) -> LanguageIdentifier:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE)
    identifier.set_languages(sorted(languages))
    return identifier
