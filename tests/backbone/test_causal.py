from random import Random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers.tiny_models import CAUSAL
from xprops.backbone import attention, packing
from xprops.backbone.decoding import DecodingConfig, SeededTopPSampler
from xprops.backbone.devices import DeviceLimit
from xprops.backbone.kernels import chunked_loss, eager_attention
from xprops.backbone.packing import QUERY_BLOCK_SIZE, pack_sequences, split_into_packs
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError

# Bloom does not use the attention interface, so it runs without sequence packing.
CAUSAL_FAMILIES = (*CAUSAL, "qwen2", "qwen3", "mistral", "bloom", "gemma2")


def make_random_examples(example_count=9, word_count=2):
    rng = Random(0)
    shared_prompts = [[5, 6, 7, 8], [5, 6, 9], [5]]

    def sample_token_ids(min_length, max_length):
        return [rng.randrange(10, 200) for _ in range(rng.randint(min_length, max_length))]

    examples = []
    for _ in range(example_count):
        shared_prompt_ids = rng.choice(shared_prompts)
        word_ids = [~rng.randrange(word_count)] if word_count else []
        prompt_ids = [*shared_prompt_ids, *word_ids, *sample_token_ids(0, 3)]
        examples.append(TokenizedExample(prompt_ids, sample_token_ids(1, 40)))
    return examples


def compute_padded_reference(model, examples, word_embeddings):
    sequences = [torch.tensor(example.prompt_ids + example.target_ids) for example in examples]
    input_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    attention_mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, sequences)), batch_first=True)
    inputs_embeds = torch.where(
        input_ids[..., None] < 0,
        word_embeddings[(~input_ids).clamp(min=0)],
        model.get_input_embeddings()(input_ids.clamp(min=0)),
    )
    logits = model(inputs_embeds=inputs_embeds, attention_mask=attention_mask).logits
    losses = []
    num_correct = []
    for sequence_logits, example in zip(logits, examples, strict=True):
        labels = torch.tensor(example.target_ids)
        target_logits = sequence_logits[len(example.prompt_ids) - 1 :][: len(labels)]
        losses.append(torch.nn.functional.cross_entropy(target_logits, labels, reduction="sum"))
        num_correct.append((target_logits.argmax(-1) == labels).sum())
    return torch.stack(losses), torch.stack(num_correct)


@pytest.mark.parametrize("family", CAUSAL_FAMILIES)
@pytest.mark.parametrize("use_sdpa", [False, True])
def test_loss_and_gradient_match_padded_reference(make_backbone, load_reference_model, monkeypatch, family, use_sdpa):
    monkeypatch.setattr(chunked_loss, "MAX_LOGIT_BYTES", DeviceLimit(80_000, 0))
    monkeypatch.setattr(chunked_loss, "MAX_SOFTMAX_ELEMENTS", DeviceLimit(5_000, 0))
    monkeypatch.setattr(eager_attention, "MAX_ATTENTION_SCORES", DeviceLimit(20_000, 0))
    if use_sdpa:  # Force SDPA, which is the attention kernel on GPUs.
        monkeypatch.setattr(attention, "MAX_EAGER_SCORES_PER_HEAD", 0)
    examples = make_random_examples()
    word_embeddings = (0.2 * torch.randn(2, 32, generator=torch.Generator().manual_seed(0))).requires_grad_()
    loss_weights = torch.linspace(0.5, 2, len(examples))
    actual_scores = make_backbone(family)(examples, word_embeddings)
    expected_nll, expected_num_correct = compute_padded_reference(
        load_reference_model(family), examples, word_embeddings
    )

    tolerance = {"atol": 2e-3, "rtol": 1e-3}
    torch.testing.assert_close(actual_scores.nll, expected_nll, **tolerance)
    assert actual_scores.num_correct.tolist() == expected_num_correct.tolist()
    assert actual_scores.num_tokens.tolist() == [len(example.target_ids) for example in examples]
    torch.testing.assert_close(
        *(torch.autograd.grad(loss @ loss_weights, word_embeddings) for loss in (actual_scores.nll, expected_nll)),
        **tolerance,
    )


@pytest.mark.parametrize("family", CAUSAL)
def test_scores_are_independent_of_batch_composition(make_backbone, monkeypatch, family):
    backbone = make_backbone(family)
    examples = make_random_examples()
    word_embeddings = torch.randn(2, 32)
    unbatched_nll = torch.cat([backbone([example], word_embeddings).nll for example in examples])
    torch.testing.assert_close(backbone(examples[::-1], word_embeddings).nll.flip(0), unbatched_nll)
    monkeypatch.setattr(packing, "MAX_PACKED_TOKENS", DeviceLimit(50, 0))
    torch.testing.assert_close(backbone.score_in_batches(examples, word_embeddings).nll, unbatched_nll)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(-1, 1), min_size=1, max_size=50), min_size=1, max_size=8), st.integers(1, 80))
def test_packing_deduplicates_prefixes_and_preserves_causal_attention(sequences, max_tokens):
    packed_sequences = pack_sequences(sequences)
    prefixes = {
        tuple(sequence[:prefix_length]) for sequence in sequences for prefix_length in range(1, len(sequence) + 1)
    }
    assert len(prefixes) <= len(packed_sequences.input_ids) < len(prefixes) + QUERY_BLOCK_SIZE
    for sequence, token_indices in zip(sequences, packed_sequences.token_indices, strict=True):
        assert packed_sequences.input_ids[token_indices].tolist() == sequence
        assert packed_sequences.position_ids[token_indices].tolist() == list(range(len(sequence)))
        for position, packed_index in enumerate(token_indices):
            block_index, query_index = divmod(packed_index, QUERY_BLOCK_SIZE)
            is_attended = packed_sequences.attention_mask[block_index, 0, query_index]
            assert (
                packed_sequences.block_key_indices[block_index][is_attended].tolist() == token_indices[: position + 1]
            )
    assert sorted(index for batch in split_into_packs(sequences, max_tokens) for index in batch) == list(
        range(len(sequences))
    )


@pytest.mark.parametrize("family", [*CAUSAL, "bloom"])
@pytest.mark.parametrize("beams", [1, 3])
def test_batched_generation_matches_unbatched_transformers(make_backbone, load_reference_model, family, beams):
    backbone = make_backbone(family)
    model = load_reference_model(family)
    examples = make_random_examples(5, word_count=0)
    expected_token_ids = [
        model.generate(
            inputs_embeds=model.get_input_embeddings()(torch.tensor([example.prompt_ids])),
            max_new_tokens=6,
            num_beams=beams,
        )[0].tolist()
        for example in examples
    ]
    assert backbone.generate(examples, DecodingConfig(6, beams), ()) == [
        text.strip() for text in backbone.tokenizer.decode(expected_token_ids)
    ]


def test_top_p_sampling_matches_renormalized_probabilities():
    probs = torch.tensor([0.05, 0.5, 0.15, 0.3])
    batch_size = 4000
    sampler = SeededTopPSampler(0.75, 1.0, range(batch_size))
    sampled_ids = sampler(torch.zeros(batch_size, 0), probs.log().repeat(batch_size, 1)).argmax(1)
    torch.testing.assert_close(
        sampled_ids.bincount(minlength=4) / batch_size, torch.tensor([0, 0.625, 0, 0.375]), atol=0.025, rtol=0
    )


@pytest.mark.parametrize("decoding", [DecodingConfig(5), DecodingConfig(5, beams=2), DecodingConfig(5, top_p=0.9)])
def test_first_line_is_non_empty_despite_high_newline_logits(make_backbone, decoding):
    backbone = make_backbone("gpt2")
    logit_bias = torch.zeros(backbone.vocab_size).index_fill(
        0, torch.tensor([backbone.bos_token_id, *backbone.tokenizer.encode(["\n "])[0]]), 50
    )
    backbone.model.lm_head.register_forward_hook(lambda module, inputs, logits: logits + logit_bias)
    lines = backbone.generate(make_random_examples(4, word_count=0), decoding, range(4), stop_at_newline=True)
    assert all(line and "\n" not in line for line in lines)


def test_sequence_longer_than_context_is_rejected(make_backbone):
    backbone = make_backbone("gpt2")
    (target_ids,) = backbone.tokenizer.encode(["the sea" + " ship" * 10])
    with pytest.raises(XPropsError, match=r"starting 'the sea.* has 1029 tokens, .* max_position_embeddings=1024"):
        backbone([TokenizedExample([5], [6]), TokenizedExample([5] * 1020, target_ids[:10])])
