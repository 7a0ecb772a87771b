"""Parity tests of each optimized code path against unbatched transformers or plain PyTorch."""

from random import Random

import pytest
import torch

from tests.backbone.test_causal import compute_padded_reference
from tests.helpers.tiny_models import CAUSAL
from xprops.backbone import batching, generation, packing
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.devices import DeviceLimit
from xprops.backbone.kernels import eager_attention
from xprops.backbone.kernels.eager_attention import KeyValues
from xprops.backbone.tokens import TokenizedExample


def make_shared_prompt_examples(use_words=True):
    """Return two groups of examples that each share a long prompt, plus two truncated prompts and two short prompts.

    Each shared prompt contains an imaginary word if `use_words` is true.
    """
    rng = Random(0)

    def sample_token_ids(token_count):
        return [rng.randrange(10, 200) for _ in range(token_count)]

    first_prompt, second_prompt = (
        [*sample_token_ids(30), ~index if use_words else 7, *sample_token_ids(packing.MIN_SHARED_PROMPT_TOKENS)]
        for index in (0, 1)
    )
    prompts = [first_prompt + sample_token_ids(token_count) for token_count in (0, 0, 3, 9, 1)]
    prompts += [second_prompt] * 4 + [first_prompt[:20], second_prompt[:70], [5], [5, 6]]
    rng.shuffle(prompts)
    return [TokenizedExample(prompt, sample_token_ids(rng.randint(1, 30))) for prompt in prompts]


def record_forward_shapes(backbone):
    """Return a list that receives the (batch_size, seq_length) of each forward pass through the model's last block."""
    shapes = []
    *_, (_, _, block) = backbone.iter_blocks()
    block.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape[:-1]))
    return shapes


@pytest.mark.parametrize("family", [*CAUSAL, "qwen3"])
def test_shared_prompt_scores_match_padded_reference(make_backbone, load_reference_model, monkeypatch, family):
    monkeypatch.setattr(packing, "MAX_PACKED_TOKENS", DeviceLimit(40, 0))
    monkeypatch.setattr(eager_attention, "MAX_ATTENTION_SCORES", DeviceLimit(15_000, 0))
    backbone = make_backbone(family)
    examples = make_shared_prompt_examples()
    word_embeddings = 0.2 * torch.randn(2, 32)
    forward_shapes = record_forward_shapes(backbone)
    scores = backbone.score_in_batches(examples, word_embeddings)
    expected_nll, expected_num_correct = compute_padded_reference(
        load_reference_model(family), examples, word_embeddings
    )
    torch.testing.assert_close(scores.nll, expected_nll, atol=2e-3, rtol=1e-4)
    assert scores.num_correct.tolist() == expected_num_correct.tolist()
    assert sum(shape.numel() for shape in forward_shapes) < 0.7 * sum(
        len(example.prompt_ids + example.target_ids) for example in examples
    )


@pytest.mark.parametrize("family", CAUSAL)
@pytest.mark.parametrize("target_lengths", [(900, 3, 400), (500, 450)])
def test_long_sequence_loss_and_gradient_match_padded_reference(
    make_backbone, load_reference_model, family, target_lengths
):
    rng = Random(0)
    word_embeddings = torch.randn(1, 32, requires_grad=True)
    examples = [TokenizedExample([5, ~0], [rng.randrange(10, 200) for _ in range(length)]) for length in target_lengths]
    actual_nll = make_backbone(family)(examples, word_embeddings).nll
    expected_nll, _ = compute_padded_reference(load_reference_model(family), examples, word_embeddings)
    torch.testing.assert_close(actual_nll, expected_nll, atol=1e-2, rtol=1e-4)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss.sum(), word_embeddings) for loss in (actual_nll, expected_nll)), atol=1e-2, rtol=1e-2
    )


@pytest.mark.parametrize("family", [*CAUSAL, "mistral"])
@pytest.mark.parametrize("beams", [1, 3])
def test_shared_prompt_generation_matches_transformers(make_backbone, load_reference_model, monkeypatch, family, beams):
    monkeypatch.setattr(packing, "MAX_PACKED_TOKENS", DeviceLimit(8, 0))
    monkeypatch.setattr(batching, "MAX_GENERATION_BATCH_SIZE", 4 * beams)
    backbone = make_backbone(family)
    model = load_reference_model(family)
    examples = make_shared_prompt_examples(use_words=False)
    embedding_layer = model.get_input_embeddings()
    generate_kwargs = {"max_new_tokens": 20, "num_beams": beams}
    expected_token_ids = [
        model.generate(inputs_embeds=embedding_layer(torch.tensor([example.prompt_ids])), **generate_kwargs)[0].tolist()
        for example in examples
    ]
    assert backbone.generate(examples, DecodingConfig(20, beams), ()) == [
        text.strip() for text in backbone.tokenizer.decode(expected_token_ids)
    ]


@pytest.mark.parametrize("family", ["llama", "opt", "bart", "t5"])
@pytest.mark.parametrize("decoding", [DecodingConfig(24, no_repeat_ngram=2), DecodingConfig(24, top_p=0.9)])
def test_removing_finished_sequences_preserves_outputs(make_backbone, monkeypatch, family, decoding):
    backbone = make_backbone(family)
    rng = Random(0)
    examples = [
        backbone.add_special_tokens([rng.randrange(10, 40) for _ in range(1 + index % 7)], [], None)
        for index in range(30)
    ]
    examples = [
        example._replace(decoder_start_ids=[*example.decoder_start_ids, 10 + index])
        if example.decoder_start_ids
        else example
        for index, example in enumerate(examples)
    ]
    is_eos = torch.arange(backbone.vocab_size) == backbone.tokenizer.hf_tokenizer.eos_token_id

    def force_eos_pseudorandomly(_module, _inputs, logits):
        return logits + 100 * is_eos * (logits[..., 3:].argsort(-1)[..., -3:].sum(-1, keepdim=True) % 7 == 0)

    backbone.model.lm_head.register_forward_hook(force_eos_pseudorandomly)
    unbatched_outputs = [backbone.generate([example], decoding, [seed])[0] for seed, example in enumerate(examples)]
    monkeypatch.setattr(generation, "MIN_FINISHED_COUNT", 2)
    batch_sizes = []
    backbone.model.lm_head.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    assert backbone.generate(examples, decoding, range(len(examples))) == unbatched_outputs
    assert batch_sizes[0] == 30
    assert len(set(batch_sizes)) > 2


@pytest.mark.parametrize("query_length", [1, 5])
def test_split_kv_attention_matches_sdpa_on_concatenated_kv(monkeypatch, query_length):
    monkeypatch.setattr(eager_attention, "MAX_ATTENTION_SCORES", DeviceLimit(100, 0))
    query = torch.randn(6, 4, query_length, 8)
    local_kv = torch.randn(2, 6, 2, 7, 8)
    shared_kv = torch.randn(2, 3, 2, 9, 8)
    local_mask = torch.randn(6, 4, query_length, 7)
    shared_mask = torch.randn(3, 1, 1, 9)
    keys, values = torch.cat([local_kv, shared_kv.repeat_interleave(2, 1)], 3)
    mask = torch.cat([local_mask, shared_mask.repeat_interleave(2, 0).expand(-1, 4, query_length, -1)], 3)
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=1, enable_gqa=True)
    actual = eager_attention.compute_attention(
        query, [KeyValues(*local_kv, local_mask), KeyValues(*shared_kv, shared_mask)], 0.0
    )
    torch.testing.assert_close(actual, expected.transpose(1, 2))


def test_scores_reflect_weight_update_and_match_inference_mode(make_backbone):
    examples = [TokenizedExample([5, 6], [7, 8, 9])]
    with torch.inference_mode():
        expected = make_backbone("llama", seed=1)(examples).nll
    backbone = make_backbone("llama")
    assert not torch.allclose(backbone(examples).nll, expected)
    backbone.load_state_dict(make_backbone("llama", seed=1).state_dict())
    torch.testing.assert_close(backbone(examples).nll, expected)
