"""Tiny random models of any transformers architecture, configured so that each special feature changes the logits."""

import io
import json
from dataclasses import fields
from functools import cache

import sentencepiece
import torch
import transformers

from tests.helpers import tiny_models

SLIDING_WINDOW = 6
SPECIAL_TOKENS = ["<pad>", "<eos>", "<bos>", "<unk>"]

# `build_config` uses only the keys that are fields of the config class.
SMALL_CONFIG_VALUES = {
    name: value
    for value, names in (
        (32, "hidden_size d_model n_embd cross_attention_hidden_size word_embed_proj_dim embedding_size"),
        (48, "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dff"),
        (16, "moe_intermediate_size shared_expert_intermediate_size q_lora_rank kv_lora_rank"),
        (2, "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers"),
        (4, "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok linear_num_key_heads"),
        (8, "head_dim d_kv qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim"),
        (4, "num_experts num_local_experts n_routed_experts qk_rope_head_dim rotary_dim linear_num_value_heads"),
        (1, "n_group topk_group first_k_dense_replace"),
        (1024, "max_position_embeddings n_positions"),
        (SLIDING_WINDOW, "sliding_window attention_chunk_size local_radius"),
        (0.2, "initializer_range init_std"),
        (2.0, "attn_logit_softcapping final_logit_softcapping logits_scaling embedding_multiplier"),
        (True, "scale_embedding use_sliding_window"),
    )
    for name in names.split()
}
LOCAL_THEN_GLOBAL = {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_OVERRIDES = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 4,
    "enable_moe_block": True,
    "top_k_experts": 2,
}
# Applied after SMALL_CONFIG_VALUES.
OVERRIDES_BY_MODEL_TYPE = {
    "gemma3_text": LOCAL_THEN_GLOBAL,
    "gemma4_text": GEMMA4_OVERRIDES,
    "olmo3": LOCAL_THEN_GLOBAL,
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "marian": {"share_encoder_decoder_embeddings": False, "tie_word_embeddings": False, "vocab_size": 80},
    "deepseek_v3": {"num_key_value_heads": 4},
    "siglip_vision_model": {"image_size": 28, "patch_size": 14},
    "gemma3": {"mm_tokens_per_image": 4},
    "qwen3_5_vision": {"depth": 1},
}


def build_config(config_class, token_kwargs, **overrides):
    """Build a small `config_class` instance, including its sub-configs."""
    values = SMALL_CONFIG_VALUES | token_kwargs
    kwargs = {field.name: values[field.name] for field in fields(config_class) if field.name in values}
    default_config = config_class()
    for name in config_class.sub_configs:
        if sub_config := getattr(default_config, name):
            kwargs[name] = build_config(type(sub_config), token_kwargs)
    if config_class.model_type == "t5gemma":  # the encoder and the decoder differ in hidden_size, as in t5gemma-9b-2b
        kwargs["encoder"] = build_config(type(default_config.encoder), token_kwargs, hidden_size=24)
    if default_config.is_encoder_decoder and not config_class.sub_configs:
        kwargs["decoder_start_token_id"] = token_kwargs["eos_token_id"]
    return config_class(**kwargs | OVERRIDES_BY_MODEL_TYPE.get(config_class.model_type, {}) | overrides)


@cache
def train_sentencepiece():
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(tiny_models.TOKENIZER_CORPUS), model_writer=model_file, vocab_size=70, minloglevel=2
    )
    return model_file.getvalue()


@cache
def build_byte_level_tokenizer():
    bpe = tiny_models.train_byte_level_bpe(SPECIAL_TOKENS)
    return transformers.GPT2Tokenizer(**bpe, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", unk_token="<unk>")


def build_tokenizer(architecture_name, directory):
    if architecture_name in ("marian", "m2m_100"):
        model_path, vocab_path = directory / "source.spm", directory / "vocab.json"
        model_path.write_bytes(train_sentencepiece())
        processor = sentencepiece.SentencePieceProcessor(str(model_path))
        token_strings = dict.fromkeys(
            ["<s>", "<pad>", "</s>", "<unk>", *processor.id_to_piece(list(range(len(processor))))]
        )
        token_strings |= dict.fromkeys(
            f"target{index}" for index in range(30)
        )  # Marian's decoder has a larger vocabulary
        vocab_path.write_text(json.dumps({token: index for index, token in enumerate(token_strings)}))
        if architecture_name == "marian":
            return transformers.MarianTokenizer(str(model_path), str(model_path), str(vocab_path))
        return transformers.M2M100Tokenizer(str(vocab_path), str(model_path))
    if architecture_name == "nllb":
        return transformers.NllbTokenizer(**tiny_models.train_sentencepiece_bpe())
    if architecture_name == "pegasus":
        return transformers.PegasusTokenizer(vocab=tiny_models.build_unigram_vocab(["<pad>", "</s>", "<unk>"]))
    if architecture_name == "mbart":
        return transformers.MBartTokenizer(vocab=tiny_models.build_unigram_vocab(["<s>", "<pad>", "</s>", "<unk>"]))
    if architecture_name in ("t5", "mt5", "umt5", "longt5"):
        return transformers.T5Tokenizer(vocab=tiny_models.build_unigram_vocab(["<pad>", "</s>", "<unk>"]), extra_ids=0)
    return build_byte_level_tokenizer()


def save_architecture(architecture_name, directory, **overrides):
    """Save a model and its tokenizer. `architecture_name` is a model type or a key of `tiny_models.MODEL_TYPES`."""
    tokenizer = build_tokenizer(architecture_name, directory)
    language_token_ids = getattr(tokenizer, "lang_code_to_id", {}).values()  # M2M100's IDs are >= len(tokenizer)
    vocab_size = max(len(tokenizer) - 1, *language_token_ids, 0) + 1
    token_kwargs = {
        **dict.fromkeys(("vocab_size", "decoder_vocab_size", "vocab_size_per_layer_input"), vocab_size),
        **{f"{token}_token_id": getattr(tokenizer, f"{token}_token_id") for token in ("pad", "eos", "bos")},
    }
    config_class = transformers.CONFIG_MAPPING[tiny_models.MODEL_TYPES.get(architecture_name, architecture_name)]
    config = build_config(config_class, token_kwargs, **overrides)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if architecture_name == "qwen3_5":  # its checkpoints are multimodal, but `auto_class` loads only the text model
            auto_class = transformers.AutoModelForImageTextToText
        model = auto_class.from_config(config)
        for tensor_name, tensor in model.state_dict().items():
            if tensor_name.endswith(("bias", "sinks")) and tensor.is_floating_point():
                tensor += 0.2 * torch.randn_like(tensor)
        model.get_input_embeddings().weight.data[0].normal_(std=0.2)  # the padding token's row is initialized to zero
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)
