import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers.tiny_models import CAUSAL, SEQ2SEQ
from xprops.backbone.config import BackboneConfig
from xprops.backbone.loading import load_backbone, load_causal_backbone, resolve_dtype
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("capabilities", "family", "expected"),
    [
        ({"avx512_bf16": True}, "llama", torch.bfloat16),
        ({"avx2": True}, "llama", torch.float32),
        ({"amx_bf16": True}, "gpt2", torch.float32),
    ],
)
def test_auto_dtype_on_cpu_is_bfloat16_only_where_accelerated_and_safe(monkeypatch, capabilities, family, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert resolve_dtype(BackboneConfig("any"), family, CPU) == expected


def test_t5_is_rejected_in_float16(make_backbone):
    with pytest.raises(XPropsError, match="t5 models produce incorrect results in float16"):
        make_backbone("t5", dtype="float16")


def test_losses_are_float32_and_finite_in_half_precision(make_backbone):
    backbone = make_backbone("llama", dtype="float16")
    backbone.model.lm_head.weight *= 40
    scores = backbone([TokenizedExample([5], list(range(10, 200)) * 5)])
    assert scores.nll.dtype == torch.float32
    assert torch.finfo(torch.float16).max < scores.nll < torch.inf


def test_fingerprint_depends_on_weights_but_not_dtype(make_backbone):
    fingerprints = {make_backbone("llama", dtype=dtype).fingerprint for dtype in ("float32", "bfloat16", "float16")}
    assert len(fingerprints) == 1
    assert make_backbone("llama", seed=1).fingerprint not in fingerprints


@pytest.mark.parametrize("family", [*CAUSAL, *SEQ2SEQ])
def test_special_token_strings_are_tokenized_as_text(make_backbone, family):
    tokenizer = make_backbone(family).tokenizer
    text = f"sea {tokenizer.hf_tokenizer.eos_token} ship"
    (token_ids,) = tokenizer.encode([text])
    assert tokenizer.hf_tokenizer.eos_token_id not in token_ids
    assert tokenizer.decode([token_ids])[0].strip() == text


def test_encoder_decoder_architecture_and_empty_directory_are_rejected(tiny_model_path, tmp_path):
    with pytest.raises(XPropsError, match="is an encoder-decoder, but a causal model is required"):
        load_causal_backbone(BackboneConfig(tiny_model_path("t5")), CPU)
    with pytest.raises(XPropsError, match=r"Cannot load the backbone .* must contain a complete"):
        load_backbone(BackboneConfig(str(tmp_path)), CPU)


def test_moved_backbone_error_recommends_backbone_option(tmp_path):
    with pytest.raises(XPropsError, match=r"no such directory.* --backbone \(backbone= in Python\)") as error_info:
        load_backbone(BackboneConfig(str(tmp_path / "moved")), CPU)
    assert "login" not in str(error_info.value)


@pytest.mark.parametrize(
    ("has_bfloat16", "family", "expected"),
    [
        (False, "opt", torch.float16),
        (False, "bart", torch.float16),
        (False, "t5", torch.float32),
        (False, "mt5", torch.float32),
        (True, "opt", torch.bfloat16),
        (True, "gpt2", torch.float32),
    ],
)
def test_auto_dtype_on_cuda_is_float16_only_where_safe(monkeypatch, has_bfloat16, family, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bfloat16)
    assert resolve_dtype(BackboneConfig("any"), family, torch.device("cuda")) == expected


def test_remote_code_does_not_run_by_default(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    with pytest.raises(XPropsError, match="custom code"):
        load_backbone(BackboneConfig(str(tmp_path)), CPU)
    assert not (tmp_path / "ran").exists()


def test_library_does_not_import_lightning_or_application_packages():
    forbidden_packages = {"lightning", "callbacks", "commands", "datamodules", "lightning_modules"}
    code = f"import sys, xprops, xprops.loading; print(sorted({forbidden_packages} & set(sys.modules)))"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == "[]"
