import json

import pytest
import torch

import xprops
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.streaming import GenerationCallbacks, use_generation_callbacks
from xprops.errors import XPropsError
from xprops.xprompt.author_lora import AuthorLora
from xprops.xprompt.prompts import parse_prompt
from xprops.xprompt.templates import Templates

AUTHORS = ("Sailor", "Baker")
PROMPTS = ["The style of <baker>:", "The style of <sailor>:", "No word:", "A text by <baker>:"]
TEXTS = ["the bread is warm", "the sea is calm", "a plain text", "the oven"]


@pytest.fixture
def make_lora_model(make_backbone):
    def build_model(family="llama", **options):
        model = AuthorLora(make_backbone(family, **options), Templates(), DecodingConfig(6, top_p=0.9), rank=2)
        model.add_authors(AUTHORS)
        torch.manual_seed(0)
        for parameter in model.get_trainable_parameters().values():
            parameter.data.normal_(std=0.2)
        return model

    return build_model


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
def test_mixed_batch_matches_peft_model_of_each_author(make_lora_model, load_reference_model, family):
    from peft import LoraConfig, get_peft_model

    model = make_lora_model(family)
    parameters = model.get_trainable_parameters()
    scores = model([parse_prompt(prompt) for prompt in PROMPTS], TEXTS)
    scores.nll.sum().backward()

    adapter_names = list(dict.fromkeys(name.split(".")[-2] for name in parameters))
    for word, adapter_name in zip(["<sailor>", "<baker>"], adapter_names, strict=True):
        lora_config = LoraConfig(r=2, lora_alpha=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
        reference_model = (
            get_peft_model(load_reference_model(family), lora_config, adapter_name).eval().base_model.model
        )
        expected_parameters = {
            f"backbone.model.{name}": value for name, value in reference_model.named_parameters() if value.requires_grad
        }
        assert expected_parameters.keys() == {name for name in parameters if adapter_name in name}
        for name, parameter in expected_parameters.items():
            parameter.data.copy_(parameters[name])
        for prompt, text, actual_nll in zip(PROMPTS, TEXTS, scores.nll, strict=True):
            if word in prompt:
                (example,) = model.prompt_tokenizer.encode_pairs([(prompt.replace(word, "the author"),)], [text])
                input_ids = torch.tensor(example.prompt_ids + example.target_ids)
                logits = reference_model(input_ids[None]).logits[0, len(example.prompt_ids) - 1 : -1]
                expected_nll = torch.nn.functional.cross_entropy(
                    logits, torch.tensor(example.target_ids), reduction="sum"
                )
                expected_nll.backward()
                torch.testing.assert_close(actual_nll, expected_nll, rtol=1e-4, atol=1e-4)
        for name, parameter in expected_parameters.items():
            torch.testing.assert_close(parameters[name].grad, parameter.grad, rtol=1e-3, atol=1e-3)


def test_prompt_without_word_uses_no_adapter(make_lora_model, make_xprompt_model):
    model = make_lora_model()
    model.perplexity(PROMPTS[0], TEXTS)
    assert model.perplexity("No word:", TEXTS) == pytest.approx(
        make_xprompt_model("llama").perplexity("No word:", TEXTS)
    )


def test_generation_is_independent_of_batch_composition(make_lora_model):
    model = make_lora_model()
    prompts = [parse_prompt(prompt) for prompt in PROMPTS]
    expected = [model.generate_from_prompts([prompt], [7], model.decoding)[0] for prompt in prompts]
    assert model.generate_from_prompts(prompts, [7] * len(prompts), model.decoding) == expected
    assert expected[0] != expected[1]


def test_export_is_format_2_and_preserves_renamed_adapter(make_lora_model, tmp_path):
    model = make_lora_model()
    expected = model.perplexity("<baker>:", TEXTS)
    model.rename_word("baker", "cook")
    model.save(tmp_path)
    assert json.loads((tmp_path / "xprops.json").read_text())["format"] == 2
    assert "in the style of <sailor>:" in (tmp_path / "README.md").read_text()
    assert xprops.load(tmp_path, device="cpu").perplexity("<cook>:", TEXTS) == pytest.approx(expected)


def test_adapters_and_words_cannot_be_combined(make_lora_model, make_xprompt_model):
    lora_model, word_model = make_lora_model(), make_xprompt_model("llama")
    for model, other_model in ((lora_model, word_model), (word_model, lora_model)):
        with pytest.raises(XPropsError, match="cannot be combined"):
            model.add_words_from_export(other_model.build_export())


@pytest.mark.parametrize("prompt", ["<baker+sailor>:", "<baker> and <sailor>:", "<baker:0.5>:"])
def test_prompt_with_several_adapters_is_rejected(make_lora_model, prompt):
    with pytest.raises(XPropsError, match="selects one adapter"):
        make_lora_model().generate(prompt)


def test_activation_checkpointing_is_rejected(make_lora_model):
    with pytest.raises(XPropsError, match="activation_checkpointing"):
        make_lora_model(activation_checkpointing=True)([parse_prompt(PROMPTS[0])], TEXTS[:1])


@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantization": "nf4"}])
def test_adapters_of_low_precision_backbone_are_float32(make_lora_model, options):
    model = make_lora_model(**options)
    assert {parameter.dtype for parameter in model.get_trainable_parameters().values()} == {torch.float32}
    assert model([parse_prompt(PROMPTS[0])], TEXTS[:1]).nll.isfinite().all()


def test_callbacks_receive_indices_of_mixed_batch(make_lora_model):
    model = make_lora_model()
    streamed_texts = [""] * len(PROMPTS)

    def append_token(token):
        streamed_texts[token.example_index] += token.text

    with use_generation_callbacks(GenerationCallbacks(append_token, lambda _: False)):
        outputs = model.generate(PROMPTS, seed=0)
    assert streamed_texts == outputs
