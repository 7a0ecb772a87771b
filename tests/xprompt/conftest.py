from functools import cache

import pytest
import torch
import transformers as hf

from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.xprompt.model import XPrompt
from xprops.xprompt.templates import Templates

CHAT_TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    ),
    # This template uses plain-text role markers, trims the user message, and inserts a space before the reply.
    "instruction": (
        "<|im_start|>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content }} <|im_end|>{% endif %}{% endfor %}"
    ),
}


@pytest.fixture
def make_xprompt_model(make_backbone):
    """Return a factory of X-Prompt models with randomly initialized word embeddings."""

    def build_model(family="gpt2", authors=("Sailor", "Baker"), length=1, seed=0, backbone_seed=0, **kwargs):
        model = XPrompt(make_backbone(family, backbone_seed), Templates(), DecodingConfig(8, top_p=0.9), **kwargs)
        model.add_authors(authors, length, "John")
        model.words.table.data.normal_(std=0.3, generator=torch.Generator().manual_seed(seed))
        return model

    return build_model


@pytest.fixture(scope="session")
def get_chat_model(tiny_model_path, tmp_path_factory):
    """Return a cached factory of X-Prompt models with `chat=True` and one of CHAT_TEMPLATES. Tests share the models."""

    @cache
    def build_model(family, template_name):
        directory = tmp_path_factory.mktemp("chat")
        tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model_path(family))
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        tokenizer.chat_template = CHAT_TEMPLATES[template_name]
        tokenizer.save_pretrained(directory)
        backbone = hf.AutoModelForCausalLM.from_pretrained(tiny_model_path(family))
        backbone.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        backbone.save_pretrained(directory)
        backbone_config = BackboneConfig(str(directory), dtype="float32")
        model = XPrompt(
            load_causal_backbone(backbone_config, torch.device("cpu")), Templates(), DecodingConfig(8), chat=True
        )
        model.add_authors(["Sailor"], 1, "John")
        return model

    return build_model
