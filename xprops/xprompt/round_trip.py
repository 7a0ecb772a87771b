"""Detection of texts that lose characters in a round trip through the tokenizer."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress

from xprops.backbone.base import Backbone
from xprops.errors import XPropsError
from xprops.grouping import group_by
from xprops.records import Text

MAX_LOST_CHARACTER_FRACTION = 0.05  # of one text
MAX_LOSSY_TEXT_FRACTION = 0.2  # of one author's texts
# Records arrive in chunks, which may contain very few texts of an author. One outlier must not reject the corpus.
MIN_LOSSY_TEXT_COUNT = 3
EXCERPT_LENGTH = 60


def validate_round_trip(backbone: Backbone, records: Sequence[Text], target_ids: Sequence[Sequence[int]]) -> None:
    """Raise `XPropsError` if over `MAX_LOSSY_TEXT_FRACTION` of an author's texts lose characters in tokenization.

    Args:
        backbone: Provides the tokenizer.
        records: The texts.
        target_ids: The token ids of each text.
    """
    tokenizer = backbone.tokenizer
    is_changed = tokenizer.find_lossy([record.text for record in records], target_ids)
    changed_records = list(compress(records, is_changed))
    lost_fractions = tokenizer.compute_lost_fractions(
        [record.text for record in changed_records], list(compress(target_ids, is_changed))
    )
    lossy_records = compress(changed_records, (fraction > MAX_LOST_CHARACTER_FRACTION for fraction in lost_fractions))
    text_counts = Counter(record.author for record in records)
    for author, author_records in group_by(lossy_records, lambda record: record.author).items():
        lossy_count = len(author_records)
        if lossy_count < MIN_LOSSY_TEXT_COUNT or lossy_count / text_counts[author] <= MAX_LOSSY_TEXT_FRACTION:
            continue
        text = author_records[0].text
        (decoded_text,) = tokenizer.decode(tokenizer.encode([text]))
        raise XPropsError(
            f"The tokenizer of {backbone.backbone_config.name} loses over {MAX_LOST_CHARACTER_FRACTION:.0%} of the"
            f" characters in {lossy_count} of {text_counts[author]} checked texts by {author!r}:"
            f" {text[:EXCERPT_LENGTH]!r} becomes {decoded_text[:EXCERPT_LENGTH]!r}."
            " Set model.backbone.name to a model with a byte-level tokenizer, such as GPT-2 or OPT."
        )
