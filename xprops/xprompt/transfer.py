"""Zero-shot style transfer (X-Prompt, section 3.2): rewriting with an imaginary word, and its metrics."""

from collections.abc import Sequence

from xprops.grouping import group_by
from xprops.metrics.aggregation import Statistics
from xprops.metrics.style import Classifier
from xprops.metrics.text import compute_bleu_statistics
from xprops.records import RewritePair, Text
from xprops.seeding import derive_seed
from xprops.xprompt.model import XPrompt
from xprops.xprompt.rewriting.inference import MAX_OUTPUT_LENGTH_RATIO


def rewrite_texts(model: XPrompt, style: str, texts: Sequence[str], beams: int) -> list[str]:
    """Rewrite each text into the style of the author `style`, by beam search."""
    token_counts = [len(token_ids) for token_ids in model.backbone.tokenizer.encode(texts)]
    max_tokens_by_text = {
        text: max(1, int(MAX_OUTPUT_LENGTH_RATIO * token_count))
        for text, token_count in zip(texts, token_counts, strict=True)
    }
    output_by_text: dict[str, str] = {}
    # A batch has one length limit, so group by `max_tokens` to keep outputs independent of batch composition.
    for max_tokens, batch_texts in group_by(max_tokens_by_text, max_tokens_by_text.__getitem__).items():
        prompts = [model.render_prompt(model.templates.rewrite, style, text=text) for text in batch_texts]
        decoding = model.decoding.apply_overrides({"max_tokens": max_tokens, "beams": beams, "top_p": None})
        generated_texts = model.generate_from_prompts(prompts, [derive_seed(text) for text in batch_texts], decoding)
        output_by_text.update(zip(batch_texts, generated_texts, strict=True))
    opening_quote = '"' if model.templates.rewrite.endswith('"') else ""
    return [_strip_quotes(opening_quote + output_by_text[text]) for text in texts]


def compute_transfer_statistics(
    outputs: Sequence[str], rewrite_pairs: Sequence[RewritePair], classifier: Classifier, target_style: str
) -> list[Statistics]:
    """Return each output's BLEU counts and whether it is classified as `target_style`, for `aggregate_statistics`."""
    bleu_statistics = compute_bleu_statistics(outputs, [pair.references for pair in rewrite_pairs])
    return [
        statistics | {"style_accuracy": [int(style == target_style)]}
        for statistics, style in zip(bleu_statistics, classifier(outputs), strict=True)
    ]


def label_by_style(rewrite_pairs: Sequence[RewritePair], source_style: str, target_style: str) -> list[Text]:
    """Return each pair's source and first reference, with the name of its style as the author."""
    return [
        text
        for pair in rewrite_pairs
        for text in (Text(source_style, pair.source), Text(target_style, pair.references[0]))
    ]


def _strip_quotes(output: str) -> str:
    """Remove the quotation marks that models often add to `output` because the prompt quotes the source."""
    if not output.startswith('"'):
        return output
    return output[1:].partition('"')[0].strip() or output
