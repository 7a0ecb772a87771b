"""Tiny random models of each family, with the family's tokenizer class, and synthetic corpora."""

import csv
import json
from itertools import product
from random import Random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from xprops.xprompt.templates import Templates

CAUSAL = ("gpt2", "opt", "llama")
SEQ2SEQ = ("t5", "bart", "mbart")
# Maps each family that is named after its tokenizer to its transformers model type.
MODEL_TYPES = {"wordpiece": "gpt2", "python": "gpt2", "qwen2-tokenizer": "qwen2", "nllb": "m2m_100"}

WORDS_BY_AUTHOR = {
    "Sailor": ["the", "sea", "ship", "storm", "anchor", "wave", "harbour", "sail"],
    "Baker": ["warm", "bread", "oven", "flour", "crust", "sugar", "dough", "cake"],
    "Star Gazer": ["bright", "moon", "comet", "orbit", "night", "planet", "lens", "sky"],
}
WORDS = [word for words in WORDS_BY_AUTHOR.values() for word in words]
TOKENIZER_CORPUS = [
    *Templates().train,
    Templates().test,
    Templates().validation,
    " ".join(WORDS),
    "as John copy reverse Johnny",
] * 3


def _train_bpe(model, pre_tokenizer, trainer):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(TOKENIZER_CORPUS, trainer)
    model_state = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model_state["vocab"], "merges": [tuple(merge) for merge in model_state["merges"]]}


def train_byte_level_bpe(special_tokens):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=480, special_tokens=special_tokens, initial_alphabet=alphabet, show_progress=False
    )
    return _train_bpe(models.BPE(), pre_tokenizers.ByteLevel(add_prefix_space=False), trainer)


def train_sentencepiece_bpe():
    special_tokens = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(vocab_size=260, special_tokens=special_tokens, show_progress=False)
    bpe = _train_bpe(models.BPE(), pre_tokenizers.Metaspace(), trainer)
    for byte in range(256):
        bpe["vocab"][f"<0x{byte:02X}>"] = len(bpe["vocab"])
    return bpe


def build_unigram_vocab(special_tokens):
    characters = "▁abcdefghijklmnopqrstuvwxyzEFGT<>/.,:"
    words = [(f"▁{word}", -2.0) for word in (*WORDS, "copy", "reverse")]
    return [*((token, 0.0) for token in special_tokens), *words, *((character, -5.0) for character in characters)]


def build_wordpiece_vocab():
    letters = "abcdefghijklmnopqrstuvwxyz"
    special_tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    token_strings = [*special_tokens, *WORDS, *letters, *(f"##{letter}" for letter in letters), *".,:<>/"]
    return {token: index for index, token in enumerate(token_strings)}


def build_tiny_model(family, layers):
    roberta_special_tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    match family:
        case "llama":
            tokenizer = transformers.LlamaTokenizer(**train_sentencepiece_bpe())
        case "wordpiece":  # has neither BOS nor EOS, and discards newlines
            tokenizer = transformers.BertTokenizer(vocab=build_wordpiece_vocab())
        case "python":
            tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
        case "qwen2-tokenizer":
            tokenizer = transformers.Qwen2Tokenizer(**train_byte_level_bpe(["<|endoftext|>"]))
        case "nllb":
            tokenizer = transformers.NllbTokenizer(**train_sentencepiece_bpe())
        case "t5":
            tokenizer = transformers.T5Tokenizer(vocab=build_unigram_vocab(["<pad>", "</s>", "<unk>"]), extra_ids=0)
        case "mbart" | "mbart50":
            tokenizer_class = transformers.MBartTokenizer if family == "mbart" else transformers.MBart50Tokenizer
            tokenizer = tokenizer_class(vocab=build_unigram_vocab(roberta_special_tokens[:4]))
        case "bart" | "blenderbot-small":
            tokenizer = transformers.RobertaTokenizer(**train_byte_level_bpe(roberta_special_tokens))
        case _:
            tokenizer = transformers.GPT2Tokenizer(**train_byte_level_bpe(["<|endoftext|>"]))

    family = MODEL_TYPES.get(family, family)
    config_kwargs = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    config_kwargs |= {"pad_token_id": tokenizer.pad_token_id}
    decoder_kwargs = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 1024,
    }
    stack_kwargs = {
        f"{stack}_{name}": value
        for stack in ("encoder", "decoder")
        for name, value in (("layers", layers), ("attention_heads", 4), ("ffn_dim", 64))
    }
    match family:
        case "t5":
            config_kwargs |= {
                "d_model": 32,
                "d_kv": 8,
                "d_ff": 64,
                "num_layers": 2,
                "num_heads": 4,
                "dropout_rate": 0.0,
                "decoder_start_token_id": 0,
            }
        case "bart" | "mbart" | "mbart50" | "blenderbot-small" | "m2m_100":
            config_kwargs |= {
                "d_model": 32,
                "init_std": 0.2,
                "decoder_start_token_id": 2,
                "max_position_embeddings": 1024,
                **stack_kwargs,
            }
        case "opt":
            config_kwargs |= decoder_kwargs | {"ffn_dim": 64, "word_embed_proj_dim": 32, "init_std": 0.2}
        case "gpt2":
            config_kwargs |= decoder_kwargs | {"initializer_range": 0.2}
        case "bloom":
            config_kwargs |= {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
        case _:
            config_kwargs |= decoder_kwargs | {
                "intermediate_size": 64,
                "num_key_value_heads": 2,
                "head_dim": 8,
                "initializer_range": 0.2,
            }
    config = transformers.AutoConfig.for_model(family.removesuffix("50"), **config_kwargs)
    auto_class = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto_class.from_config(config), tokenizer


def save_tiny_model(family, directory, seed=0, layers=2):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        for component in build_tiny_model(family, layers):
            component.save_pretrained(directory)
    return str(directory)


def write_table(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def make_author_rows(rows_per_author=41):
    rng = Random(0)
    return [
        (author, " ".join(rng.sample(words, rng.randint(4, 7))))
        for author, words in WORDS_BY_AUTHOR.items()
        for _ in range(rows_per_author)
    ]


def make_task_rows(row_count=61):
    rows = []
    for index, (first_word, second_word) in enumerate(Random(0).sample(list(product(WORDS, repeat=2)), row_count)):
        source = f"{first_word} {second_word}" + " sky" * (index % 3)
        if index % 2:
            rows.append((source, f"{second_word} {first_word}", "reverse"))
        else:
            rows.append((source, f"{first_word} {second_word}", "copy"))
    return rows
