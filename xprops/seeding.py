"""Hashes and derived seeds, which make sampling independent of rank, batch composition and resumption."""

import hashlib
import json
import os

# Reuse one encoder: `json.dumps` would construct one per call, and `hash_json` is called millions of times.
_encode_json = json.JSONEncoder(sort_keys=True).encode


def get_global_seed() -> int:
    """Return the run's `seed_everything`, which Lightning stores in the environment for every rank."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))


def hash_json(*values: object) -> str:
    """Return a hash of JSON values that is stable across processes and versions."""
    return hashlib.blake2b(_encode_json(values).encode(), digest_size=16).hexdigest()


def derive_seed(*values: object) -> int:
    """Return a 60-bit seed or sort key that depends only on `values`."""
    return int(hash_json(*values)[:15], 16)
