"""Parity tests of `embed_prompt` against transformers' `inputs_embeds`."""

import pytest
import torch

from tests.helpers.tiny_models import CAUSAL
from xprops.errors import XPropsError
from xprops.records import Text
from xprops.xprompt.author_lora import AuthorLora

PROMPT = "The style of <sailor:0.7+baker:0.3> is clear, as in <baker>:"


@pytest.mark.parametrize("family", CAUSAL)
def test_transformers_generates_same_text_from_embeddings(make_xprompt_model, load_reference_model, family):
    model = make_xprompt_model(family, length=2, multiline=True).eval()
    embeddings = model.embed_prompt(PROMPT)
    output_ids = load_reference_model(family).generate(
        inputs_embeds=embeddings[None], max_new_tokens=8, do_sample=False
    )
    expected = model.backbone.tokenizer.hf_tokenizer.decode(output_ids[0], skip_special_tokens=True)
    assert model.generate(PROMPT, top_p=None) == expected.strip()


def test_embeddings_are_one_detached_matrix_for_each_prompt(make_xprompt_model):
    model = make_xprompt_model()
    embeddings_with_word, embeddings_without_word = model.embed_prompt(["<baker>", "the sea"])
    assert embeddings_with_word.shape == (2, model.backbone.embedding_dim)  # BOS and the imaginary word
    assert embeddings_with_word[1].equal(model.words["baker"][0])
    assert (embeddings_with_word.dtype, embeddings_with_word.requires_grad) == (torch.float32, False)
    assert embeddings_without_word.equal(model.embed_prompt("the sea"))


def test_messages_use_chat_template_and_are_tokenized_literally(get_chat_model):
    model = get_chat_model("gpt2", "chatml")
    messages = [{"role": "system", "content": "the sea"}, {"role": "user", "content": "a <br> ship"}]
    tokenizer = model.backbone.tokenizer.hf_tokenizer
    input_ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert model.embed_prompt(messages, literal=True).equal(model.backbone.model.get_input_embeddings()(input_ids[0]))
    is_word = (model.embed_prompt(messages, word="sailor") == model.words["sailor"]).all(-1)
    assert is_word.sum() == 1


def test_kv_prefix_is_omitted_with_one_warning(make_xprompt_model, caplog):
    model = make_xprompt_model("llama")
    expected = model.embed_prompt(PROMPT)
    model.add_kv_prefixes([Text("Sailor", "the sea and the ship"), Text("Baker", "warm bread in the oven")], 3, 0)
    assert model.embed_prompt(PROMPT).equal(expected)
    model.embed_prompt(PROMPT)
    assert sum("KV prefix" in message for message in caplog.messages) == 1


def test_lora_model_is_rejected(make_xprompt_model):
    model = make_xprompt_model()
    with pytest.raises(XPropsError, match=r"model\.lora_rank"):
        AuthorLora(model.backbone, model.templates, model.decoding).embed_prompt("the sea")
