from random import Random

import pytest

from xprops.backbone.kv_prefixes import FIRST_PREFIX_TOKEN_ID
from xprops.backbone.packing import pack_sequences


@pytest.mark.parametrize("prefix_length", [0, 40])
@pytest.mark.parametrize("seed", range(3))
def test_each_token_attends_exactly_to_its_causal_context(seed, prefix_length):
    rng = Random(seed)
    sequences = [[]]
    for _ in range(30):
        first_prefix_id = FIRST_PREFIX_TOKEN_ID - prefix_length * rng.randrange(3)
        prefix_ids = range(first_prefix_id, first_prefix_id - prefix_length, -1)
        sequences.append([1, *prefix_ids, *rng.choices(range(3), k=rng.randint(1, 50))])
    packed_batch = pack_sequences(sequences)
    attended_indices = [
        key_indices[query_mask].tolist()
        for key_indices, block_mask in zip(packed_batch.block_key_indices, packed_batch.attention_mask, strict=True)
        for query_mask in block_mask[0]
    ]
    for sequence, token_indices in zip(sequences, packed_batch.token_indices, strict=True):
        for position, (token_id, token_index) in enumerate(zip(sequence, token_indices, strict=True)):
            if token_id > FIRST_PREFIX_TOKEN_ID:
                assert packed_batch.input_ids[token_index] == token_id
                assert attended_indices[token_index] == token_indices[: position + 1]
