from argparse import Namespace

import pytest
import torch
import transformers

from tests.props.conftest import EXAMPLES
from tests.xprompt.conftest import CHAT_TEMPLATES
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.loading import load_causal_backbone
from xprops.baselines.adapter import Adapter
from xprops.props.generator import Props
from xprops.props.model import AdaptedModel
from xprops.props.tasks import infer_task_defaults
from xprops.records import Text
from xprops.xprompt.model import XPrompt
from xprops.xprompt.templates import Templates

LOADING_OPTIONS = Namespace(backbone=None, device="cpu", dtype=None, trust_remote_code=False, compile=False)


def build_messages(content):
    return [{"role": "user", "content": content}]


def save_xprompt_export(directory, backbone_path, authors, word_length=1, kv_prefix_length=0, **kwargs):
    backbone = load_causal_backbone(BackboneConfig(backbone_path, dtype="float32"), torch.device("cpu"))
    model = XPrompt(backbone, Templates(), DecodingConfig(8, top_p=0.9), **kwargs)
    model.add_authors(authors, word_length, "John")
    if kv_prefix_length:
        model.add_kv_prefixes([Text(author, "warm bread oven flour") for author in authors], kv_prefix_length, seed=0)
    model.words.table.data.normal_(generator=torch.Generator().manual_seed(len(authors)))
    model.save(directory)
    return str(directory)


def save_props_export(directory, backbone_path, method, beams=1):
    torch.manual_seed(0)
    config = BackboneConfig(backbone_path, dtype="float32")
    model = AdaptedModel(
        config, torch.device("cpu"), method, infer_task_defaults(EXAMPLES), DecodingConfig(6, beams), 32, 16
    )
    for parameter in model.get_trainable_parameters().values():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save(directory)
    return str(directory)


@pytest.fixture(scope="session")
def chat_backbone_path(tiny_model_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat_backbone")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model_path("gpt2"))
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = CHAT_TEMPLATES["chatml"]
    tokenizer.save_pretrained(directory)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model_path("gpt2"))
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def exports(chat_backbone_path, tmp_path_factory):
    """Map each export name to its directory. All exports share one backbone."""
    root_directory = tmp_path_factory.mktemp("exports")
    chat_kwargs = {"chat": True, "multiline": True}
    return {
        "crew": save_xprompt_export(root_directory / "crew", chat_backbone_path, ["Sailor", "Captain"], **chat_kwargs),
        "bakery": save_xprompt_export(
            root_directory / "bakery", chat_backbone_path, ["Baker"], kv_prefix_length=2, **chat_kwargs
        ),
        "plain": save_xprompt_export(root_directory / "plain", chat_backbone_path, ["Poet"]),
        "props": save_props_export(root_directory / "props", chat_backbone_path, Props()),
        "adapter": save_props_export(root_directory / "adapter", chat_backbone_path, Adapter()),
    }
