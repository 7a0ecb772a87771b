"""Hashes of texts and their sentences, for duplicate detection."""

from collections.abc import Sequence
from hashlib import blake2b

from xprops.records import Example, Text
from xprops.sentences import split_sentences


def hash_text(text: str) -> int:
    """Return a 64-bit hash that ignores letter case and spacing. Run directories store it, so it must not change."""
    normalized_text = " ".join(text.casefold().split())
    return int.from_bytes(blake2b(normalized_text.encode(errors="surrogatepass"), digest_size=8).digest(), "little")


def hash_sentences(text: str) -> dict[int, int]:
    """Return the length of each distinct sentence of `text`, by its hash."""
    sentences = [sentence for line in text.split("\n") for sentence in split_sentences(line)]
    return {hash_text(sentence): len(sentence) for sentence in sentences}


def hash_record(record: Text | Example) -> int:
    """Hash a record's text or source."""
    return hash_text(record.text if isinstance(record, Text) else record.source)


def hash_training_split(records: Sequence[Text | Example], *, multiline: bool) -> list[int]:
    """Return the distinct hashes of `records`, sorted. With `multiline`, add those of their documents and sentences."""
    hashes = set(map(hash_record, records))
    for record in records:
        if multiline and isinstance(record, Text):
            hashes.update(hash_sentences(record.text))
            if record.document_id is not None:
                hashes.add(record.document_id)
    return sorted(hashes)
