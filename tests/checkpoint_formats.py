"""Conversion of a saved model to the `.bin` checkpoint formats of older hub repositories."""

import json
import shutil

import torch
import transformers as hf


def copy_as_bin_checkpoint(source_directory, output_directory, *, use_zip=False, shard_count=1):
    """Copy `source_directory`, replacing its safetensors with `shard_count` `.bin` files that include tied weights."""
    shutil.copytree(source_directory, output_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    is_seq2seq = hf.AutoConfig.from_pretrained(source_directory).is_encoder_decoder
    auto_class = hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM
    state_dict = auto_class.from_pretrained(source_directory).state_dict()
    if shard_count == 1:
        torch.save(state_dict, output_directory / "pytorch_model.bin", _use_new_zipfile_serialization=use_zip)
        return output_directory

    weight_map = {}
    for index in range(shard_count):
        filename = f"pytorch_model-{index + 1:05}-of-{shard_count:05}.bin"
        shard = dict(list(state_dict.items())[index::shard_count])
        torch.save(shard, output_directory / filename, _use_new_zipfile_serialization=use_zip)
        weight_map |= dict.fromkeys(shard, filename)
    index_path = output_directory / "pytorch_model.bin.index.json"
    index_path.write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return output_directory
