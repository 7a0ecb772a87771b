import json

import pytest
import torch
from transformers import DynamicCache

import xprops
from tests.helpers.tiny_models import CAUSAL, WORDS
from xprops.backbone import packing
from xprops.backbone.decoding import DecodingConfig
from xprops.errors import XPropsError
from xprops.export import MANIFEST_FILENAME
from xprops.records import Text
from xprops.xprompt.prompts import parse_prompt
from xprops.xprompt.words import remove_kv_prefixes

TRAINING_TEXTS = [Text("Sailor", "the sea and the ship"), Text("Baker", "warm bread in the oven")]
# Maps each prompt to the blends (word name -> weight) whose KV prefixes it attends to. <poet> has no KV prefix.
PREFIXES_BY_PROMPT = {
    "The style of <sailor> is clear:": [{"sailor": 1}],
    "The style of <baker> is clear:": [{"baker": 1}],
    "<baker> or <sailor> or <baker>": [{"baker": 1}, {"sailor": 1}],
    "As <sailor:0.7+baker:0.3>:": [{"sailor": 0.7, "baker": 0.3}],
    "The style of <poet> is clear:": [],
    "As <sailor+poet>:": [],
    "The style of the sea:": [],
}
PROMPTS = [parse_prompt(prompt) for prompt in PREFIXES_BY_PROMPT]
TEXTS = [" ".join(WORDS[index : 3 * index + 2]) for index in range(len(PROMPTS))]


@pytest.fixture
def make_prefixed_model(make_xprompt_model):
    def build_model(family="llama", prefix_length=5):
        model = make_xprompt_model(family, ["Sailor", "Poet", "Baker"])
        model.add_kv_prefixes(TRAINING_TEXTS, prefix_length, 0)
        model.words.prefix_table.data.normal_(generator=torch.Generator().manual_seed(0))
        return model

    return build_model


def compute_reference_logits(reference_model, model, prompt, blends, continuation_ids):
    """Compute one sequence's logits with transformers, inserting the prefixes into the KV cache after token 0."""
    (example,), word_inputs = model.tokenize_examples([remove_kv_prefixes(prompt)], ["sea"])
    input_ids = torch.tensor([example.prompt_ids + continuation_ids])
    inputs_embeds = model.backbone.embed_tokens(input_ids, word_inputs).detach()
    cache = DynamicCache()
    reference_model(inputs_embeds=inputs_embeds[:, :1], cache=cache, use_cache=True)
    for blend in blends:
        prefix = sum(weight * model.words.get_prefixes()[word_name] for word_name, weight in blend.items())
        for layer_idx, (keys, values) in enumerate(prefix.permute(1, 2, 3, 0, 4)):
            cache.update(keys[None], values[None], layer_idx)
    logits = reference_model(inputs_embeds=inputs_embeds[:, 1:], cache=cache, use_cache=True).logits
    return logits[0, len(example.prompt_ids) - 2 :]


def compute_reference_nll(reference_model, model):
    losses = []
    for prompt, blends, text in zip(PROMPTS, PREFIXES_BY_PROMPT.values(), TEXTS, strict=True):
        (example,), _ = model.tokenize_examples([prompt], [text])
        logits = compute_reference_logits(reference_model, model, prompt, blends, example.target_ids[:-1])
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(example.target_ids), reduction="sum"))
    return torch.stack(losses)


def train_model(model, step_count, lr=0.05):
    optimizer = torch.optim.Adam(model.get_trainable_parameters().values(), lr)
    prompts = [parse_prompt(f"As <{model.authors[text.author]}>:") for text in TRAINING_TEXTS]
    for _ in range(step_count):
        optimizer.zero_grad()
        model(prompts, TRAINING_TEXTS).nll.sum().backward()
        optimizer.step()


@pytest.mark.parametrize("family", [*CAUSAL, "qwen3"])
def test_packed_loss_and_gradient_match_transformers(make_prefixed_model, load_reference_model, family):
    model = make_prefixed_model(family)
    actual_nll = model(PROMPTS, TEXTS).nll
    expected_nll = compute_reference_nll(load_reference_model(family), model)
    torch.testing.assert_close(actual_nll, expected_nll, atol=1e-3, rtol=1e-4)
    gradients = [torch.autograd.grad(nll.sum(), model.words.prefix_table) for nll in (actual_nll, expected_nll)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("prefix_length", [5, packing.MIN_SHARED_PROMPT_TOKENS, packing.LONG_SEQUENCE_TOKENS])
def test_batched_scores_match_transformers(make_prefixed_model, load_reference_model, prefix_length):
    model = make_prefixed_model(prefix_length=prefix_length)
    copy_count = packing.MIN_SHARING_PROMPTS
    expected = compute_reference_nll(load_reference_model("llama"), model).repeat(copy_count)
    torch.testing.assert_close(
        model.score_texts(PROMPTS * copy_count, TEXTS * copy_count).nll, expected, atol=1e-3, rtol=1e-4
    )


@pytest.mark.parametrize(("family", "prefix_length"), [*((family, 5) for family in CAUSAL), ("llama", 64)])
def test_greedy_generation_matches_transformers(make_prefixed_model, load_reference_model, family, prefix_length):
    model, reference_model = make_prefixed_model(family, prefix_length), load_reference_model(family)
    expected = []
    for prompt, blends in zip(PROMPTS, PREFIXES_BY_PROMPT.values(), strict=True):
        token_ids = []
        while len(token_ids) < 4 and model.backbone.tokenizer.eos_token_id not in token_ids:
            token_ids.append(
                int(compute_reference_logits(reference_model, model, prompt, blends, token_ids)[-1].argmax())
            )
        expected.append(model.backbone.tokenizer.decode([token_ids])[0].strip())
    examples, word_inputs = model.tokenize_examples(PROMPTS * 4, ["sea"] * 4 * len(PROMPTS))
    assert model.backbone.generate(examples, DecodingConfig(4), (), word_embeddings=word_inputs) == expected * 4


def test_beam_search_matches_token_prompt_with_same_kv_cache(make_prefixed_model):
    model = make_prefixed_model("gpt2")
    backbone = model.backbone
    examples, word_inputs = model.tokenize_examples(PROMPTS[:2], ["sea"] * 2)
    token_prompt_examples = []
    for example, prefix_rows, first_token_id in zip(
        examples, word_inputs.prefix_rows.values(), (300, 320), strict=True
    ):
        input_ids = [backbone.bos_token_id, *range(first_token_id, first_token_id + len(prefix_rows))]
        cache = backbone.model(torch.tensor([input_ids]), cache=DynamicCache(), use_cache=True).cache
        key_values = torch.stack([torch.cat([layer.keys, layer.values]) for layer in cache.layers])
        word_inputs.key_values.data[prefix_rows.start : prefix_rows.stop] = key_values.movedim(3, 0)[1:]
        token_prompt_examples.append(example._replace(prompt_ids=input_ids + example.prompt_ids[1:]))
    decoding = DecodingConfig(6, beams=3)
    expected = backbone.generate(token_prompt_examples, decoding, (), word_embeddings=word_inputs.embeddings)
    assert backbone.generate(examples, decoding, (), word_embeddings=word_inputs) == expected
    assert backbone.generate(examples, decoding, (), word_embeddings=word_inputs.embeddings) != expected


def test_prefixes_add_no_input_tokens_and_only_batch_words_are_gathered(make_xprompt_model):
    model = make_xprompt_model(authors=[f"a{index}" for index in range(20)])
    model.add_kv_prefixes([Text(author, "the sea") for author in model.authors], 40, 0)
    _, word_inputs = model.tokenize_examples([parse_prompt("<a3>:"), parse_prompt("<a7>:")], ["sea"] * 2)
    assert len(word_inputs.key_values) == 2 * 40
    input_lengths = []
    model.backbone.model.base_model.register_forward_hook(
        lambda _, __, output: input_lengths.append(output.last_hidden_state.shape[1])
    )
    model.score_texts([parse_prompt("<a3>:"), parse_prompt("<a7>:")], ["sea"] * 2)
    assert input_lengths == [packing.QUERY_BLOCK_SIZE]


def test_trained_embedding_is_independent_of_kv_prefix(make_xprompt_model):
    embedding_only_model, model = make_xprompt_model(), make_xprompt_model()
    model.add_kv_prefixes(TRAINING_TEXTS, 4, 0)
    train_model(embedding_only_model, 10)
    train_model(model, 10)
    torch.testing.assert_close(model.words.table, embedding_only_model.words.table, atol=1e-4, rtol=1e-3)
    texts = [TRAINING_TEXTS[0].text]
    assert model.perplexity("As <sailor>:", texts) < embedding_only_model.perplexity("As <sailor>:", texts)


def test_frozen_words_are_unchanged_and_have_no_new_prefix(make_xprompt_model):
    model = make_xprompt_model(authors=["Sailor", "Poet"])
    model.add_kv_prefixes(TRAINING_TEXTS[:1], 4, 0)
    model.add_authors(["Baker"], 1, "John")
    model.add_kv_prefixes([*TRAINING_TEXTS, Text("Poet", "moon")], 6, 0)
    initial_prefixes = {word_name: prefix.clone() for word_name, prefix in model.words.get_prefixes().items()}
    train_model(model, 2)
    prefixes = model.words.get_prefixes()
    is_unchanged = {word_name: torch.equal(prefixes[word_name], initial_prefixes[word_name]) for word_name in prefixes}
    assert is_unchanged == {"sailor": True, "baker": False}


def test_batch_without_prefixed_word_has_zero_prefix_table_gradient(make_prefixed_model):
    model = make_prefixed_model()
    model([parse_prompt("As <poet>:")], ["sea"]).nll.sum().backward()
    assert not model.words.prefix_table.grad.any()


@pytest.mark.parametrize(
    ("options", "max_error"), [({"activation_checkpointing": True}, 1e-5), ({"quantization": "int8"}, 0.2)]
)
def test_gradient_with_memory_saving_backbone_matches_default_backbone(
    make_prefixed_model, make_backbone, options, max_error
):
    model = make_prefixed_model()
    (expected_gradient,) = torch.autograd.grad(model(PROMPTS, TEXTS).nll.sum(), model.words.prefix_table)
    model.backbone = make_backbone("llama", **options)
    (actual_gradient,) = torch.autograd.grad(model(PROMPTS, TEXTS).nll.sum(), model.words.prefix_table)
    assert (actual_gradient - expected_gradient).norm() / expected_gradient.norm() < max_error


def test_merged_and_renamed_exports_preserve_perplexities(make_prefixed_model, make_xprompt_model, tmp_path):
    model, embedding_only_model = make_prefixed_model(), make_xprompt_model("llama", ["Sailor", "Poet", "Baker"])
    model.save(tmp_path / "prefixed")
    embedding_only_model.save(tmp_path / "plain")
    merged_model = xprops.load(tmp_path / "plain", tmp_path / "prefixed", tmp_path / "plain")
    assert list(merged_model.words.row_ranges) == ["sailor", "poet", "baker", "sailor_2", "baker_2"]
    merged_model.rename_word("baker_2", "cook")
    merged_model.save(tmp_path / "merged")
    reloaded_model = xprops.load(tmp_path / "merged")
    assert reloaded_model.perplexity("As <cook>:", TEXTS) == model.perplexity("As <baker>:", TEXTS)
    assert reloaded_model.perplexity("As <baker>:", TEXTS) == embedding_only_model.perplexity("As <baker>:", TEXTS)
    formats = {path.name: json.loads((path / MANIFEST_FILENAME).read_text())["format"] for path in tmp_path.iterdir()}
    assert formats == {"plain": 1, "prefixed": 2, "merged": 2}


def test_unsupported_backbone_error_names_reason(make_xprompt_model):
    with pytest.raises(XPropsError, match=r"cannot take KV prefixes.*attention interface.*model.kv_prefix_length=0"):
        make_xprompt_model("bloom").add_kv_prefixes(TRAINING_TEXTS, 4, 0)


def test_exported_prefix_does_not_decode_to_initialization_text(make_xprompt_model, load_reference_model, tmp_path):
    """Test the worst case for leakage: one initialization text and no training.

    In Llama, the value vectors of layer 0 depend only on the token ID, so nearest-neighbor search can invert them.
    """
    model, reference_model = make_xprompt_model("llama", ["Sailor"]), load_reference_model("llama")
    text = " ".join(WORDS)
    (token_ids,) = model.backbone.encode_targets([text])
    model.add_kv_prefixes([Text("Sailor", text)], len(token_ids), 0)
    model.save(tmp_path)

    def compute_first_layer_values(input_ids):
        return reference_model(input_ids, use_cache=True).cache.layers[0].values.transpose(1, 2).flatten(2)

    vocab_values = compute_first_layer_values(torch.arange(model.backbone.vocab_size)[:, None])[:, 0]

    def count_recovered_trigrams(values):
        # The attack assumes that the set of token IDs is known, and recovers only their order.
        candidate_ids = torch.tensor(token_ids)
        decoded_ids = candidate_ids[torch.cdist(values, vocab_values[candidate_ids]).argmin(1)].tolist()
        trigrams = [token_ids[index : index + 3] for index in range(len(token_ids) - 2)]
        return sum(decoded_ids[index : index + 3] in trigrams for index in range(len(trigrams)))

    assert count_recovered_trigrams(compute_first_layer_values(torch.tensor([token_ids]))[0]) == len(token_ids) - 2
    exported_prefix = xprops.load(tmp_path).words.get_prefixes()["sailor"]
    assert count_recovered_trigrams(exported_prefix[:, 0, 1].flatten(1)) == 0


def test_initial_prefix_is_independent_of_word_order(make_xprompt_model):
    prefix_tables = []
    for text in ("the sea ship storm", "the storm sea ship", "the warm bread oven"):
        model = make_xprompt_model(authors=["Sailor"])
        model.add_kv_prefixes([Text("Sailor", text)], 8, 0)
        prefix_tables.append(model.words.prefix_table)
    assert torch.equal(prefix_tables[0], prefix_tables[1])
    assert not torch.equal(prefix_tables[0], prefix_tables[2])
