"""The keyword stage. Keywords are stored after each chunk, so an interrupted extraction resumes."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence

from datamodules.caching.corpus_cache import CorpusCache
from datamodules.caching.keyword_files import KeywordFile
from xprops import distributed
from xprops.backbone.causal import CausalBackbone
from xprops.progress import iter_chunks_with_progress
from xprops.protocols import InferenceMapper
from xprops.records import Text
from xprops.xprompt.keywords import KeywordConfig, can_select_keyword, select_keywords

EXTRACTION_CHUNK_SIZE = 256  # texts per rank
ROUND_STRIDE = 3  # a round extracts every third pending text; each new keyword eliminates other candidate texts


def get_or_extract_required_keywords(
    train_texts: Sequence[tuple[str, str]],
    sampled_indices: Iterable[int],
    held_out_texts: Sequence[tuple[str, str]],
    backbone: CausalBackbone,
    config: KeywordConfig,
    file: KeywordFile,
    map_inference: InferenceMapper,
) -> dict[str, str | None]:
    """Return the keywords that a run depends on, by text. See `get_or_extract_keywords` for the last four arguments.

    A held-out keyword is out of distribution if no training text of its author has it, whether or not the run samples
    that text. Since a keyword occurs in its text, only the training texts that contain a held-out keyword can matter.

    Args:
        train_texts: The (author, text) of each training record.
        sampled_indices: The indices into `train_texts` that the run trains on.
        held_out_texts: The (author, text) of each record that may be used for OOD metrics.
    """
    keywords = _read_on_rank_zero(file, (text for _, text in train_texts))
    required_texts = [*(train_texts[index] for index in sampled_indices), *held_out_texts]
    keywords |= get_or_extract_keywords((text for _, text in required_texts), backbone, config, file, map_inference)

    unseen_keywords_by_author: dict[str, set[str]] = defaultdict(set)
    for author, text in held_out_texts:
        if keyword := keywords[text]:
            unseen_keywords_by_author[author].add(keyword.casefold())
    pending_texts = train_texts
    while pending_texts:
        for author, text in pending_texts:
            if keyword := keywords.get(text):
                unseen_keywords_by_author[author].discard(keyword.casefold())
        pending_texts = [
            (author, text)
            for author, text in pending_texts
            if text not in keywords and can_select_keyword(text, unseen_keywords_by_author[author])
        ]
        stride = ROUND_STRIDE if len(pending_texts) > EXTRACTION_CHUNK_SIZE else 1
        round_texts = (text for _, text in pending_texts[::stride])
        keywords |= get_or_extract_keywords(round_texts, backbone, config, file, map_inference)
    return keywords


def get_or_extract_keywords(
    texts: Iterable[str],
    backbone: CausalBackbone,
    config: KeywordConfig,
    file: KeywordFile,
    map_inference: InferenceMapper = distributed.map_across_ranks,
) -> dict[str, str | None]:
    """Return each text's keyword, extracting and storing those that `file` lacks.

    Every rank must call this function. Only rank 0 accesses the file, and a lock serializes runs that share it.

    Args:
        texts: The texts, which may contain duplicates.
        backbone: The model that extracts and ranks the keywords.
        config: The keyword extraction config.
        file: The file of stored keywords.
        map_inference: Distributes each chunk across ranks.

    Returns:
        The keyword by text, or None for a text that has no keyword.
    """
    requested_texts = dict.fromkeys(texts)
    is_rank_zero = distributed.get_rank() == 0
    stored_keywords = _read_on_rank_zero(file, requested_texts)
    if len(stored_keywords) == len(requested_texts):  # Return before locking, which requires write access.
        return stored_keywords

    def extract_keywords(chunk: Sequence[str]) -> list[str | None]:
        return select_keywords(backbone, chunk, config)

    # Another run may hold the lock for hours. Poll, so that no collective operation exceeds its timeout.
    while not distributed.all_gather_object(is_rank_zero and file.try_lock())[0]:
        pass
    try:
        keywords = _read_on_rank_zero(file, requested_texts)
        missing_texts = sorted((text for text in requested_texts if text not in keywords), key=len)
        description = "Extracting keywords" if is_rank_zero else None
        chunk_size = EXTRACTION_CHUNK_SIZE * distributed.get_world_size()
        for chunk in iter_chunks_with_progress(missing_texts, chunk_size, description):
            new_keywords = dict(zip(chunk, map_inference(extract_keywords, chunk), strict=True))
            keywords |= new_keywords
            if is_rank_zero:
                file.append(new_keywords)
    finally:
        if is_rank_zero:
            file.unlock()
    return keywords


def look_up_keywords(texts: Sequence[str], file: KeywordFile, cache: CorpusCache[Text]) -> list[str | None] | None:
    """Return each text's keyword in order, or None if any is not in `file`. `texts` is a prefix of the corpus."""
    content = file.read_bytes()

    def parse_keywords() -> list[str | None] | None:
        keywords = file.parse(content)
        return [keywords[text] for text in texts] if all(text in keywords for text in texts) else None

    return cache.get_or_compute(
        ["keywords", str(file.path), len(texts)], parse_keywords, hashlib.sha256(content).hexdigest()
    )


def _read_on_rank_zero(file: KeywordFile, texts: Iterable[str]) -> dict[str, str | None]:
    """Return, on every rank, the keywords that rank 0's file has for `texts`."""
    keywords = file.parse(file.read_bytes()) if distributed.get_rank() == 0 else {}
    return distributed.all_gather_object({text: keywords[text] for text in texts if text in keywords})[0]
