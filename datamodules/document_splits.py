"""Split assignment for a multiline corpus: a document's chunks, and its near-duplicates, stay in one split."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from datamodules.corpus import SPLITS, Corpus
from datamodules.text_hashes import hash_sentences, hash_text
from xprops.errors import format_list
from xprops.grouping import group_by
from xprops.records import Text
from xprops.seeding import derive_seed

# Two documents are near-duplicates if their common sentences cover at least this fraction of the shorter text.
NEAR_DUPLICATE_OVERLAP = 2 / 3
# Shorter texts, such as tweets, are checked only for exact duplicates.
MIN_NEAR_DUPLICATE_CHARACTERS = 280


class ChunkedDocument(NamedTuple):
    """A complete text and its chunks. A text within the length limit has one chunk."""

    record: Text
    chunks: list[Text]


def count_documents(records: Iterable[Text]) -> int:
    """Count the distinct documents in `records`. A record without a `document_id` counts as one document."""
    chunk_counts = Counter(record.document_id for record in records)
    return chunk_counts.pop(None, 0) + len(chunk_counts)


def split_documents(documents: Sequence[ChunkedDocument], fractions: Mapping[str, float], seed: int) -> Corpus[Text]:
    """Split each author's documents, independently of their order.

    Args:
        documents: Distinct documents. Each author has at least three chunks.
        fractions: The fraction of each author's documents in each held-out split.
        seed: Seed of the assignment.
    """
    documents = sorted(documents, key=lambda document: derive_seed(seed, document.record.text))
    cluster_ids = find_near_duplicates([document.record.text for document in documents])
    clusters = group_by(range(len(documents)), cluster_ids.__getitem__).values()
    groups_by_author: dict[str, list[list[ChunkedDocument]]] = {}
    splits: dict[str, list[Text]] = {split: [] for split in SPLITS}
    shared_documents = set()
    for indices in clusters:
        groups = group_by([documents[index] for index in indices], lambda document: document.record.author)
        for author, group in groups.items():
            groups_by_author.setdefault(author, []).append(group)
            if len(groups) > 1:
                shared_documents.add(group[0].record)

    authors_split_by_chunk = []
    authors_with_near_duplicates = []
    for author, author_groups in sorted(groups_by_author.items()):
        chunk_groups = [[chunk for document in group for chunk in document.chunks] for group in author_groups]
        # A cluster shared with another author must stay in train, or it could leak into a held-out split.
        training_indices = {index for index, group in enumerate(author_groups) if group[0].record in shared_documents}
        if len(chunk_groups) - max(1, len(training_indices)) < len(fractions):
            chunk_groups = [document.chunks for group in author_groups for document in group]
            training_indices = set()
            if len(chunk_groups) >= len(SPLITS):
                authors_with_near_duplicates.append(author)
            else:
                chunk_groups = _split_by_chunk(author_groups, seed)
                authors_split_by_chunk.append(author)
        assigned_splits = _assign_splits(chunk_groups, fractions, training_indices)
        for chunk_group, split in zip(chunk_groups, assigned_splits, strict=True):
            splits[split] += chunk_group

    splits = _remove_repeated_chunks(splits)
    duplicate_count = len(documents) - count_documents(chain.from_iterable(splits.values()))
    notes = [
        f"{description}: {format_list(authors, 5)}."
        for description, authors in (
            ("Authors with under three documents, whose documents are split by chunk", authors_split_by_chunk),
            ("Authors with too few documents, whose near-duplicates span splits", authors_with_near_duplicates),
        )
        if authors
    ]
    return Corpus(splits, Counter({"duplicate": duplicate_count}), notes)


def find_near_duplicates(texts: Sequence[str]) -> list[int]:
    """Return a cluster ID for each text. Near-duplicates have the same ID, transitively.

    A sentence is indexed only under the first text that has it, so boilerplate does not take quadratic time.
    """
    parent_indices = list(range(len(texts)))

    def find_root(index: int) -> int:
        while parent_indices[index] != index:
            parent_indices[index] = parent_indices[parent_indices[index]]
            index = parent_indices[index]
        return index

    first_index_by_sentence: dict[int, int] = {}
    text_lengths = {}
    for index, text in enumerate(texts):
        if len(text) <= MIN_NEAR_DUPLICATE_CHARACTERS:
            continue
        sentence_lengths = hash_sentences(text)
        text_lengths[index] = sum(sentence_lengths.values())
        overlap_lengths = Counter[int]()
        for sentence_hash, length in sentence_lengths.items():
            overlap_lengths[first_index_by_sentence.setdefault(sentence_hash, index)] += length
        for other_index, overlap_length in overlap_lengths.items():
            if overlap_length >= NEAR_DUPLICATE_OVERLAP * min(text_lengths[index], text_lengths[other_index]):
                parent_indices[find_root(index)] = find_root(other_index)
    return [find_root(index) for index in range(len(texts))]


def _split_by_chunk(groups: Sequence[Sequence[ChunkedDocument]], seed: int) -> list[list[Text]]:
    """Return one list per chunk, shuffled by `seed`. Only the longest document of each group in `groups` is used."""
    documents = [max(group, key=lambda document: len(document.record.text)) for group in groups]
    chunks = [chunk for document in documents for chunk in document.chunks]
    return [[chunk] for chunk in sorted(chunks, key=lambda chunk: derive_seed(seed, chunk.text))]


def _assign_splits(
    chunk_groups: Sequence[Sequence[Text]], fractions: Mapping[str, float], training_indices: set[int]
) -> list[str]:
    """Return the split of each chunk group. Held-out splits are filled greedily up to their document counts."""
    document_counts = [1 if len(chunk_group) == 1 else count_documents(chunk_group) for chunk_group in chunk_groups]
    document_count = sum(document_counts)
    # By default the largest group stays in train, so that train is non-empty and contains any dominant document.
    training_indices = training_indices or {
        max(range(len(chunk_groups)), key=lambda index: (len(chunk_groups[index]), index))
    }
    assignments = ["train"] * len(chunk_groups)
    for split_number, (split, fraction) in enumerate(fractions.items(), 1):
        candidate_indices = [
            index
            for index, assigned_split in enumerate(assignments)
            if assigned_split == "train" and index not in training_indices
        ]
        later_split_count = len(fractions) - split_number
        remaining_count = max(1, round(fraction * document_count))
        selected_indices = []
        for index in candidate_indices[: len(candidate_indices) - later_split_count]:
            if document_counts[index] <= remaining_count:
                selected_indices.append(index)
                remaining_count -= document_counts[index]
        for index in selected_indices or sorted(candidate_indices, key=document_counts.__getitem__)[:1]:
            assignments[index] = split
    return assignments


def _remove_repeated_chunks(splits: Mapping[str, list[Text]]) -> dict[str, list[Text]]:
    """Remove each held-out text that is also in an earlier split, such as a disclaimer that ends every document."""
    if all(record.document_id is None for records in splits.values() for record in records):
        return dict(splits)  # whole texts are already distinct
    disjoint_splits = {}
    earlier_hashes: set[int] = set()
    for split in SPLITS:
        disjoint_splits[split] = [record for record in splits[split] if hash_text(record.text) not in earlier_hashes]
        earlier_hashes.update(hash_text(record.text) for record in splits[split])
    return disjoint_splits
