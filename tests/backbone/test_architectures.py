"""Parity of each supported architecture with transformers, on sequences longer than the sliding window."""

from random import Random
from unittest.mock import patch

import pytest
import torch
import transformers

import xprops
from tests.helpers.architectures import SLIDING_WINDOW, build_config, save_architecture
from tests.props.conftest import EXAMPLES
from xprops import baselines
from xprops.backbone import attention, loading, packing
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.kv_prefixes import PrefixedEmbeddings
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.model import AdaptedModel
from xprops.props.rule_adapters import PropsAdapter
from xprops.props.tasks import infer_task_defaults
from xprops.records import Text
from xprops.xprompt.author_lora import AuthorLora
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import parse_prompt
from xprops.xprompt.templates import Templates

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
TOLERANCES = {"atol": 1e-3, "rtol": 1e-4}
PREFIX_TOKEN_IDS = [40, 41, 42, 43]
WORD_ID = ~0
BEAM_SEARCH = DecodingConfig(SLIDING_WINDOW + 2, beams=2, length_penalty=0.0)

UNPACKED = {"in_place_cache", "packing"}
NO_POSITIONS = {"packing", "kv_prefixes"}
NO_ATTENTION = {"attention", "kv_prefixes", *UNPACKED}
# The features that each architecture does not support.
ARCHITECTURES = {
    architecture_name: limitations
    for limitations, architecture_names in (
        (
            set(),
            "gpt2 opt llama mistral qwen2 qwen3 qwen3_moe smollm3 phi3 olmo3 gemma3_text gemma3 gemma4_text gemma4",
        ),
        (set(), "gpt_neox gptj gemma2 mixtral granite cohere glm4 gpt_oss t5gemma"),
        (UNPACKED, "qwen3_5 lfm2 deepseek_v3"),
        (NO_POSITIONS, "falcon t5 bart mbart mt5 marian m2m_100 nllb pegasus longt5 blenderbot"),
        (NO_POSITIONS | UNPACKED, "umt5"),
        (NO_ATTENTION, "bloom"),
        (NO_ATTENTION | {"sublayers"}, "mamba"),
    )
    for architecture_name in architecture_names.split()
}
METHOD_FACTORIES = (
    lambda: Props(width=16, rules=4),
    lambda: PropsAdapter(width=16, rules=4, shared_units=2),
    lambda: baselines.Adapter(bottleneck=4),
    lambda: baselines.CaMtl(bottleneck=4),
    lambda: baselines.Mam(width=8, bottleneck=4),
    lambda: baselines.Lora(rank=2),
    baselines.FullTuning,
)


def load_tiny_backbone(architecture_name, directory, **overrides):
    return loading.load_backbone(
        BackboneConfig(save_architecture(architecture_name, directory, **overrides), dtype="float32"), CPU
    )


def load_reference_model(path):
    is_encoder_decoder = transformers.AutoConfig.from_pretrained(path).is_encoder_decoder
    auto_class = transformers.AutoModelForSeq2SeqLM if is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(path, attn_implementation="eager").requires_grad_(False)


def make_examples(backbone, *word_ids):
    """Return examples sorted by prompt length, whose sources all start with one token and `word_ids`."""
    rng = Random(0)
    examples = []
    for source_length, target_length in ((1, 3 * SLIDING_WINDOW), (3, 2), (2 * SLIDING_WINDOW, 5)):
        source_ids, target_ids = (rng.choices(range(10, 60), k=length) for length in (source_length, target_length))
        examples.append(backbone.add_special_tokens([7, *word_ids, *source_ids], target_ids, ("en", "de")))
    return examples


def sum_target_losses(logits, example):
    labels = torch.tensor(example.target_ids)
    return torch.nn.functional.cross_entropy(logits[0, -len(labels) :], labels, reduction="sum")


def compute_reference_nll(model, example):
    if model.config.is_encoder_decoder:
        decoder_input_ids = torch.tensor([[*example.decoder_start_ids, *example.target_ids[:-1]]])
        output = model(
            input_ids=torch.tensor([example.prompt_ids]), decoder_input_ids=decoder_input_ids, use_cache=False
        )
    else:
        output = model(torch.tensor([example.prompt_ids + example.target_ids[:-1]]), use_cache=False)
    return sum_target_losses(output.logits, example)


def compute_hybrid_reference_nll(model, example, key_values):
    """Compute the NLL with `key_values` inserted after token 0 in the attention layers of transformers' cache."""
    input_ids = torch.tensor([example.prompt_ids + example.target_ids[:-1]])
    cache = model(input_ids[:, :1], use_cache=True).cache
    attention_layers = [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
    for layer, (keys, values) in zip(attention_layers, key_values.permute(1, 2, 3, 0, 4), strict=True):
        layer.update(keys[None], values[None])
    logits = [
        model(input_ids[:, [index]], position_ids=torch.tensor([[index + len(key_values)]]), cache=cache).logits
        for index in range(1, input_ids.shape[1])
    ]
    return sum_target_losses(torch.cat(logits, 1), example)


def record_generation(backbone, generate):
    """Call `generate`, and return transformers' complete output."""
    original_generate = backbone.model.generate
    outputs = []

    def generate_with_scores(*args, **kwargs):
        kwargs |= {"return_dict_in_generate": True, "output_scores": True}
        outputs.append(original_generate(*args, **kwargs))
        return outputs[-1].sequences

    with patch.object(backbone.model, "generate", generate_with_scores):
        generate()
    (output,) = outputs
    return output


def build_hypotheses(backbone, examples, sequences):
    hypotheses = []
    for example, sequence in zip(examples, sequences.tolist(), strict=True):
        target_ids = sequence[len(example.decoder_start_ids) :]
        if backbone.tokenizer.eos_token_id in target_ids:
            target_ids = target_ids[: target_ids.index(backbone.tokenizer.eos_token_id) + 1]
        hypotheses.append(example._replace(target_ids=target_ids))
    return hypotheses


def check_loss(backbone, reference_model):
    examples = make_examples(backbone)
    expected_nll = torch.stack([compute_reference_nll(reference_model, example) for example in examples])
    torch.testing.assert_close(backbone(examples).nll, expected_nll, **TOLERANCES)
    with patch.object(attention, "MAX_EAGER_SCORES_PER_HEAD", 0):  # SDPA is the attention kernel on GPUs
        torch.testing.assert_close(backbone(examples).nll, expected_nll, **TOLERANCES)


def check_special_tokens(backbone, reference_model):
    """transformers builds the decoder's input from the labels, whose language and BOS tokens xprops does not score."""
    (example,) = backbone.encode_pairs(["the sea"], ["warm bread"], [("en", "de")], 32)
    inputs = backbone.tokenizer.hf_tokenizer("the sea", text_target="warm bread", return_tensors="pt")
    if backbone.language_codes:
        assert backbone.tokenizer.hf_tokenizer.tgt_lang.startswith("de")
    logits = reference_model(**inputs).logits[:, : len(example.decoder_start_ids) + len(example.target_ids) - 1]
    torch.testing.assert_close(backbone([example]).nll[0], sum_target_losses(logits, example), **TOLERANCES)


def check_word_gradient(backbone, reference_model):
    example, *other_examples = make_examples(backbone, WORD_ID)
    word_embeddings = backbone.embed_tokens(torch.tensor([20])).requires_grad_()
    is_word = torch.tensor(example.prompt_ids + example.target_ids[:-1])[:, None] == WORD_ID
    with reference_model.get_input_embeddings().register_forward_hook(
        lambda _module, _inputs, embeddings: torch.where(is_word, word_embeddings, embeddings)
    ):
        prompt_ids = [max(token_id, 0) for token_id in example.prompt_ids]
        expected_nll = compute_reference_nll(reference_model, example._replace(prompt_ids=prompt_ids))
    actual_nll = backbone([example, *other_examples], word_embeddings).nll[0]
    torch.testing.assert_close(actual_nll, expected_nll, **TOLERANCES)
    actual, expected = (torch.autograd.grad(nll, word_embeddings)[0] for nll in (actual_nll, expected_nll))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def check_kv_prefix(backbone, reference_model):
    """Assert that a KV prefix computed from PREFIX_TOKEN_IDS has the same NLL as those tokens in the prompt."""
    key_values = backbone.compute_kv_prefix([backbone.bos_token_id, *PREFIX_TOKEN_IDS])[1:].requires_grad_()
    word_inputs = PrefixedEmbeddings(backbone.embed_tokens(torch.tensor([0])), key_values, {WORD_ID: range(4)})
    token_only_examples = make_examples(backbone, 0)
    if any(isinstance(module, torch.nn.Conv1d) for module in reference_model.modules()):
        expected_nll = [
            compute_hybrid_reference_nll(reference_model, example, key_values.detach())
            for example in token_only_examples
        ]
    else:
        expected_nll = []
        for (bos_token_id, *prompt_ids), target_ids, _ in token_only_examples:
            example = TokenizedExample([bos_token_id, *PREFIX_TOKEN_IDS, *prompt_ids], target_ids)
            expected_nll.append(compute_reference_nll(reference_model, example))
    expected_nll.append(compute_reference_nll(reference_model, token_only_examples[0]))
    examples = [*make_examples(backbone, WORD_ID), token_only_examples[0]]
    actual_nll = backbone(examples, word_inputs).nll
    torch.testing.assert_close(actual_nll, torch.stack(expected_nll), **TOLERANCES)
    (gradient,) = torch.autograd.grad(actual_nll.sum(), key_values)
    assert gradient.abs().sum((0, 3, 4)).all()  # the keys and the values of each layer
    with patch.multiple(packing, MIN_SHARED_PROMPT_TOKENS=2, MIN_SHARING_PROMPTS=2):
        torch.testing.assert_close(backbone.score_in_batches(examples, word_inputs).nll, actual_nll, **TOLERANCES)
    return word_inputs


def check_word_decoding(backbone, word_inputs):
    examples = make_examples(backbone, WORD_ID)
    with patch.multiple(packing, MIN_SHARED_PROMPT_TOKENS=2, MIN_SHARING_PROMPTS=2):
        output = record_generation(
            backbone, lambda: backbone.generate(examples, BEAM_SEARCH, (), word_embeddings=word_inputs)
        )
    uncached_nll = backbone(build_hypotheses(backbone, examples, output.sequences), word_inputs).nll
    torch.testing.assert_close(-output.sequences_scores, uncached_nll, **TOLERANCES)

    example, negative_example = examples[-1], make_examples(backbone)[0]
    decoding = DecodingConfig(SLIDING_WINDOW, guidance_scale=2.0)
    kwargs = {"word_embeddings": word_inputs, "negative_examples": {0: negative_example}}
    logits = []
    with backbone.model.register_forward_hook(lambda _, __, output: logits.append(output.logits[:, -1].clone())):
        output = record_generation(backbone, lambda: backbone.generate([example], decoding, (), **kwargs))
    cached_nll = torch.nn.functional.cross_entropy(torch.stack(logits, 2), output.sequences, reduction="none")
    uncached_nll = backbone(build_hypotheses(backbone, [example, negative_example], output.sequences), word_inputs).nll
    torch.testing.assert_close(cached_nll.sum(1), uncached_nll, **TOLERANCES)


def check_xprompt(backbone, reference_model, export_directory):
    check_word_gradient(backbone, reference_model)
    model = XPrompt(backbone, Templates(), DecodingConfig(4))
    model.add_authors(["Sailor"], 1, "John")
    word_inputs = backbone.embed_tokens(torch.tensor([20]))
    if backbone.architecture.supports("kv_prefixes"):
        word_inputs = check_kv_prefix(backbone, reference_model)
        model.add_kv_prefixes([Text("Sailor", "the sea and the ship")], 3, 0)
    check_word_decoding(backbone, word_inputs)
    model.save(export_directory)
    loaded_model = xprops.load(export_directory)
    assert loaded_model.perplexity("As <sailor>:", ["the sea"]) == model.perplexity("As <sailor>:", ["the sea"])


def build_adapted_model(backbone_config, method):
    torch.manual_seed(0)
    return AdaptedModel(backbone_config, CPU, method, infer_task_defaults(EXAMPLES), BEAM_SEARCH, 32, 16).eval()


def check_method(backbone_config, method, export_directory):
    model = build_adapted_model(backbone_config, method)
    backbone = model.backbone
    parameters = model.get_trainable_parameters()
    for parameter in parameters.values():  # zero-initialized layers would block the gradient
        parameter.data += 0.05 * torch.randn_like(parameter)
    examples = sorted(EXAMPLES, key=lambda example: len(model.tokenize_examples([example])[0].prompt_ids))
    nll = model(examples).nll
    nll.sum().backward()
    if method.tunes_backbone:
        assert all(parameter.grad is not None for parameter in backbone.get_decoder().parameters())
    else:
        assert [key for key, parameter in parameters.items() if not parameter.grad.any()] == []
    if hasattr(method, "to_sites"):  # one projection serves all attention modules
        assert method.to_sites.bias.grad.all()

    output = record_generation(backbone, lambda: model.generate_from_examples(examples, BEAM_SEARCH))
    hypotheses = build_hypotheses(backbone, model.tokenize_examples(examples), output.sequences)
    torch.testing.assert_close(-output.sequences_scores, backbone(hypotheses).nll, **TOLERANCES)

    model.save(export_directory)
    assert torch.equal(xprops.load(export_directory)(examples).nll, nll)


@pytest.mark.parametrize("architecture_name", ARCHITECTURES)
def test_architecture_matches_transformers_and_supports_each_method(architecture_name, tmp_path):
    backbone = load_tiny_backbone(architecture_name, tmp_path)
    reference_model = load_reference_model(tmp_path)
    assert set(backbone.architecture.limitations) == ARCHITECTURES[architecture_name]
    assert backbone.architecture.output_head is not None
    check_loss(backbone, reference_model)
    if not reference_model.config.is_encoder_decoder:
        check_xprompt(backbone, reference_model, tmp_path / "xprompt")
    elif reference_model.config.model_type in ("m2m_100", "marian", "mbart", "mt5", "pegasus"):
        check_special_tokens(backbone, reference_model)
    for method in (create_method() for create_method in METHOD_FACTORIES):
        if ARCHITECTURES[architecture_name].isdisjoint(method.required_features):
            check_method(backbone.backbone_config, method, tmp_path / type(method).__name__)


@pytest.mark.parametrize("architecture_name", ["gemma4_text", "gpt_oss"])
def test_prompt_is_shared_within_sliding_window(architecture_name, tmp_path):
    backbone = load_tiny_backbone(architecture_name, tmp_path, sliding_window=64)
    with patch.object(backbone, "prefill_shared_prompt", wraps=backbone.prefill_shared_prompt) as prefill:
        check_word_decoding(backbone, check_kv_prefix(backbone, load_reference_model(tmp_path)))
    assert any(call.args[0] for call in prefill.call_args_list)


@pytest.mark.parametrize("architecture_name", ["gemma3", "gemma4"])
def test_baked_word_loss_matches_xprompt_model(architecture_name, tmp_path):
    model = XPrompt(load_tiny_backbone(architecture_name, tmp_path), Templates(), DecodingConfig(4))
    model.add_authors(["Sailor"], 1, "John")
    model.bake(tmp_path / "baked")
    (example,), word_embeddings = model.tokenize_examples([parse_prompt("As <sailor>:")], ["the sea"])
    word_id = transformers.AutoTokenizer.from_pretrained(tmp_path / "baked").convert_tokens_to_ids("<sailor>")
    input_ids = [word_id if token_id < 0 else token_id for token_id in example.prompt_ids + example.target_ids[:-1]]
    logits = load_reference_model(tmp_path / "baked")(torch.tensor([input_ids])).logits
    baked_nll = sum_target_losses(logits[..., : model.backbone.vocab_size], example)
    torch.testing.assert_close(model.backbone([example], word_embeddings).nll[0], baked_nll, **TOLERANCES)


def test_t5gemma_decoder_start_ids_match_transformers(tmp_path):
    backbone = load_tiny_backbone("t5gemma", tmp_path)
    example = backbone.add_special_tokens([10], [11], None)
    decoder_input_ids = backbone.model.prepare_decoder_input_ids_from_labels(torch.tensor([example.target_ids]))
    assert decoder_input_ids.tolist() == [[*example.decoder_start_ids, 11]]


def test_padding_sensitive_model_matches_unbatched_generation(tmp_path):
    backbone = load_tiny_backbone("trocr", tmp_path)
    examples = make_examples(backbone)
    decoding = DecodingConfig(8)
    assert backbone.generate(examples, decoding, ()) == [
        backbone.generate([example], decoding, ())[0] for example in examples
    ]
    with pytest.raises(XPropsError, match="cannot decode with guidance, since padding"):
        backbone.generate(examples, DecodingConfig(8, guidance_scale=2.0), (), negative_examples={0: examples[1]})


def test_longrope_context_length_is_original_max_position_embeddings(tmp_path):
    rope_parameters = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    backbone = load_tiny_backbone(
        "phi3", tmp_path, original_max_position_embeddings=40, rope_parameters=rope_parameters
    )
    check_loss(backbone, load_reference_model(tmp_path))
    with pytest.raises(XPropsError, match="max_position_embeddings=40"):
        backbone([TokenizedExample([5] * 41, [6])])


@pytest.mark.parametrize(
    ("architecture_name", "overrides", "create_method", "expected_message"),
    [
        ("bloom", {}, Props, "cannot take attention prefixes, since none of its layers uses"),
        ("deepseek_v32", {"num_key_value_heads": 4}, Props, "its attention takes the argument `indices`"),
        ("mamba", {}, baselines.Adapter, "cannot take adapters, since .* no feed-forward module"),
        ("bert", {}, baselines.FullTuning, "cannot be a backbone, since its attention is bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, Props, "its attention is bidirectional"),
        ("nllb-moe", {}, Props, "its experts drop tokens"),
    ],
)
def test_unsupported_model_is_rejected_before_loading_weights(
    tmp_path, architecture_name, overrides, create_method, expected_message
):
    token_kwargs = {"pad_token_id": 0, "eos_token_id": 1}
    build_config(transformers.CONFIG_MAPPING[architecture_name], token_kwargs, **overrides).save_pretrained(tmp_path)
    with pytest.raises(XPropsError, match=expected_message):
        build_adapted_model(BackboneConfig(str(tmp_path)), create_method())


def test_prefix_layers_without_attention_are_rejected(tmp_path):
    with pytest.raises(XPropsError, match=r"model.method.layers=\[0\].* one of the layers \[1\]"):
        build_adapted_model(BackboneConfig(save_architecture("lfm2", tmp_path)), Props(layers=[0]))


def test_author_lora_skips_vision_encoder(tmp_path):
    model = AuthorLora(load_tiny_backbone("gemma3", tmp_path), Templates(), DecodingConfig(4), rank=2)
    model.add_authors(["Sailor", "Baker"])
    model([parse_prompt("<sailor>:"), parse_prompt("<baker>:")], ["the sea", "warm bread"]).nll.sum().backward()
    assert [key for key, parameter in model.get_trainable_parameters().items() if parameter.grad is None] == []
