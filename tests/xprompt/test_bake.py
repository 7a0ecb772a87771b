import errno
import json
import os
import shutil

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer

from tests.helpers.tiny_models import CAUSAL
from tests.xprompt.conftest import CHAT_TEMPLATES
from xprops.errors import XPropsError
from xprops.xprompt import merge
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import parse_prompt

PROMPT = "The style of <sailor> is clear, as\n<baker>:\n"
SYSTEM_PROMPT = 'Answer as "the café" does.\n\tUse C:\\new, {{ braces }} and {% tags %}.'
THINKING_TEMPLATE = (
    "{{ strftime_now('%d %b %Y') }}\n" + CHAT_TEMPLATES["chatml"] + "{% if add_generation_prompt %}"
    "{{ 'sea' if enable_thinking is defined and not enable_thinking else 'ship' }}<think>{% endif %}\n"
)


@pytest.mark.parametrize(
    ("family", "word_length"),
    [
        *((family, word_length) for family in CAUSAL for word_length in (1, 3)),  # GPT-2 and OPT tie their embeddings
        *((family, 1) for family in ("qwen2-tokenizer", "wordpiece", "python")),
    ],
)
def test_baked_model_matches_logits_and_never_generates_imaginary_word(
    make_xprompt_model, tmp_path, family, word_length
):
    model = make_xprompt_model(family, length=word_length)
    model.words.table.data *= 5  # As lm_head rows, the scaled embeddings would often produce the highest logit.
    model.bake(tmp_path)
    merged_model, tokenizer = (
        hf.AutoModelForCausalLM.from_pretrained(tmp_path),
        hf.AutoTokenizer.from_pretrained(tmp_path),
    )
    input_ids = torch.tensor([[model.backbone.bos_token_id, *tokenizer(PROMPT, add_special_tokens=False)["input_ids"]]])
    vocab_size = model.backbone.vocab_size

    (example,), word_embeddings = model.tokenize_examples([parse_prompt(PROMPT)], ["sea"])
    expected_logits = model.backbone.model(
        inputs_embeds=model.backbone.embed_tokens(torch.tensor([example.prompt_ids]), word_embeddings)
    ).logits
    logits = merged_model(input_ids).logits
    torch.testing.assert_close(logits[..., :vocab_size], expected_logits, atol=1e-4, rtol=1e-4)
    assert logits.softmax(-1)[..., vocab_size:].max() <= 1 / vocab_size
    sampled_ids = merged_model.generate(
        input_ids, do_sample=True, top_k=0, temperature=5.0, max_new_tokens=30, num_return_sequences=40
    )
    assert sampled_ids[:, len(example.prompt_ids) :].max() < vocab_size


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("word_length", [1, 2])
def test_baked_tokenizer_preserves_post_processor(make_xprompt_model, tmp_path, family, word_length):
    model = make_xprompt_model(family, length=word_length)
    model.bake(tmp_path)
    expected = model.backbone.tokenizer.hf_tokenizer("the sea")["input_ids"]
    assert hf.AutoTokenizer.from_pretrained(tmp_path)("the sea")["input_ids"] == expected


def test_baked_words_do_not_depend_on_normalizer(make_xprompt_model, tmp_path):
    make_xprompt_model().bake(tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.normalizer = None
    assert tokenizer.encode("as <baker>:").tokens == ["as", " <baker>", ":"]


def test_legacy_sentencepiece_tokenizer_inserts_no_space_after_word(tiny_model_path, make_xprompt_model, tmp_path):
    model = make_xprompt_model("llama")
    model.backbone.backbone_config.name = str(tmp_path / "legacy")
    hf.AutoModelForCausalLM.from_pretrained(tiny_model_path("llama")).save_pretrained(tmp_path / "legacy")
    hf.AutoTokenizer.from_pretrained(tiny_model_path("llama"), legacy=True).save_pretrained(tmp_path / "legacy")
    model.bake(tmp_path / "baked")
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "baked").tokenize("as <baker>:")[-2:] == [" <baker>", ":"]


def test_multi_token_word_is_rejected_if_tokenizer_class_discards_normalizer(make_xprompt_model, tmp_path):
    with pytest.raises(XPropsError, match=r"Qwen2Tokenizer.*model\.word_length=1"):
        make_xprompt_model("qwen2-tokenizer", length=2).bake(tmp_path / "baked")
    assert not list(tmp_path.iterdir())


def test_mismatched_baked_logits_are_rejected(make_xprompt_model, tmp_path, monkeypatch):
    original_add_embeddings = merge._add_embeddings
    monkeypatch.setattr(
        merge,
        "_add_embeddings",
        lambda model, table, row_by_token_id: original_add_embeddings(model, -table, row_by_token_id),
    )
    with pytest.raises(XPropsError, match="logits have a relative error"):
        make_xprompt_model().bake(tmp_path)


@pytest.mark.parametrize("directory_name", ["baked", "."])
def test_full_disk_error_names_directory_and_retry_succeeds(make_xprompt_model, tmp_path, monkeypatch, directory_name):
    def raise_disk_full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model, output_directory = make_xprompt_model(), tmp_path / directory_name
    with monkeypatch.context() as patch:
        patch.setattr(hf.PreTrainedModel, "save_pretrained", raise_disk_full)
        with pytest.raises(XPropsError, match=f"{output_directory}.*No space left"):
            model.bake(output_directory)
    assert not list(tmp_path.iterdir())

    model.bake(output_directory)
    (tmp_path / "reference").touch()
    assert (output_directory / "model.safetensors").stat().st_mode == (tmp_path / "reference").stat().st_mode
    assert not list(tmp_path.rglob(".*"))


def test_baked_chat_model_stops_at_end_of_turn_token(get_chat_model, tmp_path):
    model = get_chat_model("gpt2", "chatml")
    model.bake(tmp_path)
    stop_token_ids = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert model.backbone.tokenizer.hf_tokenizer.convert_tokens_to_ids("<|im_end|>") in stop_token_ids


def test_baked_multiline_model_stops_at_eos_token(make_xprompt_model, tiny_model_path, tmp_path):
    model = make_xprompt_model(multiline=True)
    backbone_directory = shutil.copytree(tiny_model_path("gpt2"), tmp_path / "backbone")
    hf.GenerationConfig(max_new_tokens=5).save_pretrained(backbone_directory)  # This config has no eos_token_id.
    model.backbone.backbone_config.name = str(backbone_directory)
    model.bake(tmp_path / "baked")
    assert hf.GenerationConfig.from_pretrained(tmp_path / "baked").eos_token_id == model.prompt_tokenizer.end_token_ids


@pytest.fixture
def make_chat_model(get_chat_model, monkeypatch):
    def build_model(template, word_length, system_prompt):
        base_model = get_chat_model("gpt2", "chatml")
        monkeypatch.setattr(base_model.backbone.tokenizer.hf_tokenizer, "chat_template", template)
        model = XPrompt(
            base_model.backbone, base_model.templates, base_model.decoding, chat=True, system_prompt=system_prompt
        )
        model.add_authors(["Sailor"], word_length, "John")
        return model

    return build_model


@pytest.mark.parametrize("template", [CHAT_TEMPLATES["chatml"], THINKING_TEMPLATE], ids=["chatml", "thinking"])
@pytest.mark.parametrize("word_length", [1, 2])
def test_baked_chat_template_reproduces_training_prompt_without_normalizer(
    make_chat_model, tmp_path, template, word_length
):
    model = make_chat_model(template, word_length, SYSTEM_PROMPT)
    model.bake(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path)
    backend_tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    backend_tokenizer.normalizer = None
    embedding_layer = hf.AutoModelForCausalLM.from_pretrained(tmp_path).get_input_embeddings()
    user_message = {"role": "user", "content": "Write as <sailor>, or\n<sailor>."}
    for messages, has_system_prompt in [
        ([user_message], True),
        ([{"role": "system", "content": "sea"}, user_message], False),
    ]:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert (SYSTEM_PROMPT in text) == has_system_prompt
        input_ids = torch.tensor(backend_tokenizer.encode(text, add_special_tokens=False).ids)
        torch.testing.assert_close(embedding_layer(input_ids), model.embed_prompt(messages))


def test_baked_chat_template_is_unchanged_by_default(get_chat_model, tmp_path):
    get_chat_model("gpt2", "chatml").bake(tmp_path)
    assert hf.AutoTokenizer.from_pretrained(tmp_path).chat_template == CHAT_TEMPLATES["chatml"]


def test_word_name_in_system_prompt_is_rejected(make_chat_model, tmp_path):
    with pytest.raises(XPropsError, match="--rename sailor="):
        make_chat_model(CHAT_TEMPLATES["chatml"], 1, "Sign as <sailor>.").bake(tmp_path)
