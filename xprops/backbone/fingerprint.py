"""Identifies a backbone's weights, independently of its name, path and dtype."""

import hashlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

SAMPLED_WEIGHT_COUNT = 2**15


def compute_fingerprint(model: Any) -> str:
    """Return "EMBEDDING_HASH-WEIGHT_HASH", or only the first hash for a quantized model.

    Each hash covers a sample of sign bits, which rounding preserves and further training changes.
    """
    embedding_hash = _hash_signs([model.get_input_embeddings().weight])
    if getattr(model, "is_quantized", False):
        return embedding_hash
    return f"{embedding_hash}-{_hash_signs(model.parameters())}"


def fingerprints_match(first_fingerprint: str, second_fingerprint: str) -> bool:
    """Compare the hashes that both fingerprints have."""
    return all(
        first_hash == second_hash
        for first_hash, second_hash in zip(first_fingerprint.split("-"), second_fingerprint.split("-"), strict=False)
    )


def _hash_signs(weights: Iterable[Tensor]) -> str:
    digest = hashlib.blake2b(digest_size=6)
    for weight in weights:
        digest.update(weight.detach().flatten()[:SAMPLED_WEIGHT_COUNT].signbit().cpu().numpy().tobytes())
    return digest.hexdigest()
