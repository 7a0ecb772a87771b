"""The stage that neutralizes sentences for rewrite training. Each chunk is cached, so an interrupted stage resumes."""

from collections.abc import Sequence
from functools import partial

from datamodules.caching import store
from datamodules.caching.corpus_cache import get_code_hash
from xprops import distributed
from xprops.backbone.causal import CausalBackbone
from xprops.progress import iter_chunks_with_progress
from xprops.protocols import InferenceMapper
from xprops.seeding import hash_json
from xprops.xprompt.rewriting.substitutes import Substitute, find_substitutes

CHUNK_SIZE = 128


def get_or_find_substitutes(
    sentences: Sequence[str], backbone: CausalBackbone, map_inference: InferenceMapper = distributed.map_across_ranks
) -> list[list[Substitute]]:
    """Return each sentence's substitutes. Every rank must call this function, and only rank 0 accesses the cache."""
    is_rank_zero = distributed.get_rank() == 0
    code_hash = get_code_hash() if is_rank_zero else None
    substitute_lists = []
    for chunk in iter_chunks_with_progress(sentences, CHUNK_SIZE, "Preparing rewrites" if is_rank_zero else None):
        entry_name = hash_json("substitutes", backbone.fingerprint, str(backbone.dtype), chunk)
        cached_lists = store.load_entry(entry_name, code_hash, next) if code_hash else None
        chunk_lists = distributed.all_gather_object(cached_lists)[0]
        if chunk_lists is None:
            chunk_lists = map_inference(partial(find_substitutes, backbone), chunk)
            if code_hash:
                store.save_entry(entry_name, code_hash, [chunk_lists])
        substitute_lists += [[Substitute(*fields) for fields in substitutes] for substitutes in chunk_lists]
    return substitute_lists
