"""Exports of format 2 load in every later version.

The directory `2` is never rewritten. Its exports were trained on the tiny backbones and the synthetic texts in `1`.
`perplexities.json` contains the perplexity of TEXTS after each prompt, and `losses.json` the NLL of each of EXAMPLES.
"""

import json
from pathlib import Path

import pytest

import xprops
from xprops.export import read_export
from xprops.records import Example

FIXTURE_DIRECTORY = Path(__file__).with_name("2")
BACKBONE_DIRECTORY = Path(__file__).with_name("1") / "llama"
TEXTS = ["the sea and the ship", "warm bread"]
EXAMPLES = [
    Example("bright oven", "bright oven", {"instruction": "copy"}),
    Example("flour sea", "sea flour", {"instruction": "reverse", "type": "moon"}),
]


@pytest.mark.parametrize("export_name", ["kv_prefix", "multiline"])
def test_export_reproduces_stored_perplexities_and_preserves_format_version(export_name):
    expected = json.loads((FIXTURE_DIRECTORY / "perplexities.json").read_text())[export_name]
    model = xprops.load(FIXTURE_DIRECTORY / export_name, backbone=BACKBONE_DIRECTORY)
    assert {prompt: model.perplexity(prompt, TEXTS) for prompt in expected} == pytest.approx(expected, rel=1e-4)
    assert read_export(FIXTURE_DIRECTORY / export_name).format_version == model.build_export().format_version == 2


@pytest.mark.parametrize("export_name", ["adapter_pp", "lora", "mam", "props_adapter"])
def test_props_export_reproduces_stored_losses_and_preserves_format_version(export_name):
    expected = json.loads((FIXTURE_DIRECTORY / "losses.json").read_text())[export_name]
    model = xprops.load(FIXTURE_DIRECTORY / export_name, backbone=BACKBONE_DIRECTORY.with_name("bart"))
    assert model(EXAMPLES).nll.tolist() == pytest.approx(expected, rel=1e-4)
    assert read_export(FIXTURE_DIRECTORY / export_name).format_version == model.build_export().format_version == 2
