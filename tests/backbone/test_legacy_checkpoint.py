import io
import os
import pickle
import tarfile

import pytest
import torch
import transformers as hf

from tests.checkpoint_formats import copy_as_bin_checkpoint
from xprops import pretrained
from xprops.backbone.config import BackboneConfig
from xprops.backbone.loading import load_backbone
from xprops.errors import XPropsError
from xprops.legacy_checkpoint import MAGIC_NUMBER, read_legacy_checkpoint

CPU = torch.device("cpu")


class DirectoryCreator:
    """Creates the directory `path` when an unrestricted unpickler loads it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def save_legacy_checkpoint(value, path):
    torch.save(value, path, _use_new_zipfile_serialization=False)


@pytest.fixture
def checkpoint_path(tiny_model_path, tmp_path):
    return copy_as_bin_checkpoint(tiny_model_path("opt"), tmp_path / "model") / "pytorch_model.bin"


@pytest.mark.parametrize("family", ["bart", "opt"])
@pytest.mark.parametrize(("use_zip", "shard_count"), [(False, 1), (False, 2), (True, 1), (True, 2)])
def test_bin_checkpoint_matches_safetensors(
    tiny_model_path, load_reference_model, make_backbone, tmp_path, family, use_zip, shard_count
):
    directory = copy_as_bin_checkpoint(
        tiny_model_path(family), tmp_path / "model", use_zip=use_zip, shard_count=shard_count
    )
    backbone = load_backbone(BackboneConfig(str(directory), dtype="float32"), CPU)
    torch.testing.assert_close(backbone.model.state_dict(), load_reference_model(family).state_dict(), rtol=0, atol=0)
    assert backbone.fingerprint == make_backbone(family).fingerprint


def test_bart_checkpoint_without_model_prefix_or_head_loads(
    tiny_model_path, load_reference_model, make_backbone, tmp_path
):
    directory = copy_as_bin_checkpoint(tiny_model_path("bart"), tmp_path / "model")
    state_dict = load_reference_model("bart").model.state_dict() | {"encoder.version": torch.tensor([2.0])}
    save_legacy_checkpoint(state_dict, directory / "pytorch_model.bin")
    backbone = load_backbone(BackboneConfig(str(directory), dtype="float32"), CPU)
    torch.testing.assert_close(backbone.model.state_dict(), load_reference_model("bart").state_dict(), rtol=0, atol=0)
    assert backbone.fingerprint == make_backbone("bart").fingerprint


def test_reader_preserves_dtypes_views_and_parameters(tmp_path):
    matrix = torch.arange(12.0).reshape(3, 4)
    expected = {
        "matrix": matrix,
        "view": matrix.T[1:, 1:],
        "parameter": torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)),
        "scalar": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "empty": torch.empty(0),
    }
    save_legacy_checkpoint(expected, tmp_path / "weights.bin")
    torch.testing.assert_close(read_legacy_checkpoint(tmp_path / "weights.bin"), expected, rtol=0, atol=0)


def test_model_parameters_share_storage_with_state_dict(checkpoint_path, monkeypatch):
    state_dicts = []

    def record_state_dict(*args):
        state_dicts.append(read_legacy_checkpoint(*args))
        return state_dicts[-1]

    monkeypatch.setattr(pretrained, "read_legacy_checkpoint", record_state_dict)
    model = pretrained.load_pretrained_model(hf.AutoModelForCausalLM, str(checkpoint_path.parent), dtype=torch.bfloat16)
    (state_dict,) = state_dicts
    assert {weight.data_ptr() for weight in model.parameters()} <= {tensor.data_ptr() for tensor in state_dict.values()}
    assert model.dtype == torch.bfloat16
    assert not model.use_kernels


@pytest.mark.parametrize("location", ["header", "state_dict", "storage_keys", "zip", "tar"])
def test_malicious_pickle_is_rejected_without_execution(checkpoint_path, tmp_path, location):
    payload = DirectoryCreator(tmp_path / "executed")
    match location:
        case "header":
            checkpoint_path.write_bytes(pickle.dumps(payload))
        case "state_dict":
            save_legacy_checkpoint({"weight": torch.ones(1), "payload": payload}, checkpoint_path)
        case "storage_keys":
            checkpoint_path.write_bytes(b"".join(map(pickle.dumps, [MAGIC_NUMBER, 1001, {}, {}, payload])))
        case "zip":
            torch.save({"payload": payload}, checkpoint_path)
        case "tar":
            member = tarfile.TarInfo("storages")
            member.size = len(pickle.dumps(payload))
            with tarfile.open(checkpoint_path, "w") as archive:
                archive.addfile(member, io.BytesIO(pickle.dumps(payload)))
    with pytest.raises(XPropsError, match=r"not a tensor class|other than tensors|tar format"):
        load_backbone(BackboneConfig(str(checkpoint_path.parent)), CPU)
    assert not payload.path.exists()


@pytest.mark.parametrize("byte_count", [0, 200, -1])
def test_truncated_checkpoint_raises_single_line_error(checkpoint_path, byte_count):
    checkpoint_path.write_bytes(checkpoint_path.read_bytes()[:byte_count])
    with pytest.raises(XPropsError, match=r"^Cannot load .*pytorch_model.bin is not a valid tensor checkpoint.*$"):
        load_backbone(BackboneConfig(str(checkpoint_path.parent)), CPU)
