from random import Random

import pytest
import torch
from transformers import DynamicCache

from tests.helpers.tiny_models import CAUSAL, WORDS
from xprops.backbone.tokens import TokenizedExample
from xprops.xprompt import prefix_distillation
from xprops.xprompt.kv_prefix import compute_initial_prefix
from xprops.xprompt.prefix_distillation import build_distillation_batch

PREFIX_LENGTH = 8


def make_texts(text_count, seed):
    rng = Random(seed)
    return [" ".join(rng.choices(WORDS[:8], k=rng.randint(3, 6))) for _ in range(text_count)]


def encode_lines(backbone, texts):
    return backbone.encode_targets([text + "\n" for text in texts])


def run_student(reference_model, backbone, prefix, input_ids):
    cache = DynamicCache()
    reference_model(torch.tensor([[backbone.bos_token_id]]), cache=cache, use_cache=True)
    for layer_idx, (keys, values) in enumerate(prefix.permute(1, 2, 3, 0, 4)):
        cache.update(keys[None], values[None], layer_idx)
    return reference_model(torch.tensor([input_ids]), cache=cache, use_cache=True, output_hidden_states=True)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("family", [*CAUSAL, "qwen3"])
def test_distillation_lowers_divergence_from_many_shot_prompt_on_held_out_texts(
    make_backbone, load_reference_model, family
):
    backbone, reference_model = make_backbone(family), load_reference_model(family)
    train_texts = make_texts(24, seed=0)
    context_ids = [token_id for line_ids in encode_lines(backbone, train_texts[:14]) for token_id in line_ids]

    def compute_divergence(distillation_tokens):
        prefix = compute_initial_prefix(backbone, train_texts, PREFIX_LENGTH, 0, distillation_tokens)
        divergence = 0
        for line_ids in encode_lines(backbone, make_texts(8, seed=1)):
            logits = reference_model(torch.tensor([[backbone.bos_token_id, *context_ids, *line_ids]])).logits
            teacher_log_probs = logits[0, -len(line_ids) - 1 :].log_softmax(-1)
            student_output = run_student(reference_model, backbone, prefix, [context_ids[-1], *line_ids])
            student_log_probs = student_output.logits[0].log_softmax(-1)
            divergence += (teacher_log_probs.exp() * (teacher_log_probs - student_log_probs)).sum()
        return divergence

    assert compute_divergence(1000) < compute_divergence(0)


@pytest.mark.parametrize("family", [*CAUSAL, "qwen3"])
def test_teacher_and_student_hidden_states_match_transformers(make_backbone, load_reference_model, family, monkeypatch):
    monkeypatch.setattr(prefix_distillation, "STEP_COUNT", 3)
    backbone, reference_model = make_backbone(family), load_reference_model(family)
    text_ids = encode_lines(backbone, make_texts(4, seed=0))
    start_ids = [backbone.bos_token_id, *range(300, 300 + PREFIX_LENGTH)]
    *_, (_, _, last_block) = backbone.iter_blocks()
    block_inputs = []
    with last_block.register_forward_pre_hook(lambda _, args: block_inputs.append(args[0][0])):
        prefix = prefix_distillation.distill_prefix(backbone, start_ids, text_ids, 1000, 0)
    actual_states = block_inputs[0][len(start_ids) :]

    context_ids = [backbone.bos_token_id, *(token_id for line_ids in text_ids for token_id in line_ids)]
    teacher_states = reference_model(torch.tensor([context_ids]), output_hidden_states=True).hidden_states[-2][0]
    last_text_ids = context_ids[-len(text_ids[-1]) - 1 : -1]
    student_states = run_student(reference_model, backbone, prefix, last_text_ids).hidden_states[-2][0]
    torch.testing.assert_close(actual_states[: len(context_ids)], teacher_states, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(actual_states[-len(last_text_ids) :], student_states, atol=1e-4, rtol=1e-3)


def test_forward_pass_stops_after_last_prefix_is_fitted(make_backbone, monkeypatch):
    monkeypatch.setattr(prefix_distillation, "STEP_COUNT", 3)
    backbone = make_backbone("llama")
    finished_layers = []
    for layer_idx, block in enumerate(backbone.get_decoder().layers):
        block.register_forward_hook(lambda *_, layer_idx=layer_idx: finished_layers.append(layer_idx))
    prefix = compute_initial_prefix(backbone, make_texts(6, seed=0), PREFIX_LENGTH, 0, 1000)
    assert prefix.shape[:2] == (PREFIX_LENGTH, 2)
    assert finished_layers == [0]


def test_contexts_fit_context_length_and_token_budget():
    max_length = 200
    text_ids = [[300 + index] * length for index, length in enumerate([3, 5 * max_length, 20] * 30)]
    batch = build_distillation_batch([0] * (1 + PREFIX_LENGTH), text_ids, 2 * max_length, max_length)
    context_lengths = list(map(len, batch.contexts))
    assert max(context_lengths) <= max_length
    assert 2 * max_length <= sum(context_lengths) < 3 * max_length
    assert 1 + PREFIX_LENGTH + max(map(len, batch.target_spans)) <= max_length


@pytest.mark.parametrize(("text_count", "distillation_tokens"), [(1, 1000), (6, 0)])
def test_prefix_without_targets_is_kv_cache_of_start_tokens(make_backbone, text_count, distillation_tokens):
    backbone = make_backbone("llama")
    start_ids = [backbone.bos_token_id, 300, 301]
    text_ids = encode_lines(backbone, make_texts(text_count, seed=0))
    prefix = prefix_distillation.distill_prefix(backbone, start_ids, text_ids, distillation_tokens, 0)
    assert torch.equal(prefix, backbone.compute_kv_prefix(start_ids)[1:])


def test_distillation_is_reproducible_and_restores_attention(make_backbone, monkeypatch):
    monkeypatch.setattr(prefix_distillation, "STEP_COUNT", 3)
    backbone = make_backbone("llama")
    examples = [TokenizedExample([backbone.bos_token_id, 300], [301, 302])]
    expected_nll = backbone(examples).nll
    prefixes = [compute_initial_prefix(backbone, make_texts(6, seed=0), PREFIX_LENGTH, 0, 1000) for _ in range(2)]
    assert torch.equal(*prefixes)
    assert torch.equal(backbone(examples).nll, expected_nll)


def test_prefix_does_not_decode_to_distilled_texts(make_backbone, load_reference_model):
    """Test the worst case for leakage: two texts, a position for each of their tokens, and no training.

    In Llama, the value vectors of layer 0 depend only on the token ID, so nearest-neighbor search can invert them.
    """
    backbone, reference_model = make_backbone("llama"), load_reference_model("llama")
    texts = [" ".join(WORDS[::2]), " ".join(WORDS[1::2])]
    token_ids = [token_id for line_ids in encode_lines(backbone, texts) for token_id in line_ids]

    def compute_first_layer_values(input_ids):
        return reference_model(input_ids, use_cache=True).cache.layers[0].values.transpose(1, 2).flatten(2)

    # The decoding assumes that the set of token IDs is known, and recovers only their order.
    candidate_values = compute_first_layer_values(torch.tensor(token_ids)[:, None])[:, 0]
    trigrams = [token_ids[index : index + 3] for index in range(len(token_ids) - 2)]

    def count_recovered_trigrams(values):
        decoded_ids = [token_ids[index] for index in torch.cdist(values, candidate_values).argmin(1)]
        return sum(decoded_ids[index : index + 3] in trigrams for index in range(len(trigrams)))

    assert count_recovered_trigrams(compute_first_layer_values(torch.tensor([token_ids]))[0]) == len(trigrams)
    prefix = compute_initial_prefix(backbone, texts, len(token_ids), 0, 1000)
    assert not torch.equal(prefix, compute_initial_prefix(backbone, texts, len(token_ids), 0, 0))
    assert count_recovered_trigrams(prefix[:, 0, 1].flatten(1)) == 0
