"""Derives a method's display name from a config. `fit` stores it in run.json; `report` infers it for older runs."""

import re

from commands.runs.identity import FlatConfig

METHOD_NAME_BY_CLASS = {
    "FullTuning": "FFT",
    "Adapter": "ADAPTER",
    "AdapterPlusPlus": "ADAPTER++",
    "Lora": "LoRA",
    "Mam": "MAM",
    "CaMtl": "CA-MTL",
    "Prefix": "PREFIX",
    "PrefixPlusPlus": "PREFIX++",
    "TransformerPrompt": "TRSF-P",
    "SharedTransformerPrompt": "S-TRSF-P",
    "Props": "PROPS",
    "PropsAdapter": "PROPS-ADAPTER",
}
# Keyed by (model.template_augmentation, model.content_augmentation).
METHOD_NAME_BY_AUGMENTATION = {
    (False, False): "no CAL",
    (False, True): "no template augmentation",
    (True, False): "no content augmentation",
    (True, True): "X-Prompt",
}
NO_PROMPT = "no prompt"
# Baselines sort first, as in the papers' tables.
METHOD_ORDER = (
    NO_PROMPT,
    "fixed prompt",
    "named author",
    "k-shot",
    "retrieved k-shot",
    "author LoRA",
    "prompt tuning",
    *METHOD_NAME_BY_AUGMENTATION.values(),
    *METHOD_NAME_BY_CLASS.values(),
)
# The config keys from which the method name is derived.
METHOD_DEFINING_KEYS = re.compile(
    r"model\.(templates\.(?!no_prompt)\w+|shots|retrieval|\w+_augmentation|method\.class_path)"
)


def infer_method_name(config: FlatConfig) -> str:
    """Return the display name, such as "PREFIX++" or "8-shot", for a normalized flat config."""
    if method_class := config.get("model.method.class_path"):
        return METHOD_NAME_BY_CLASS.get(method_class, method_class.rpartition(".")[2])
    if "model.word_length" not in config:
        return config.get("model.class_path", "unknown").rpartition(".")[2]
    return _infer_xprompt_method_name(config)


def strip_shot_count(method_name: str) -> str:
    """Replace a trailing shot count, as in "8-shot", with "k-shot"."""
    return re.sub(r"\d+-shot$", "k-shot", method_name)


def get_sort_index(method_name: str) -> int:
    """Return the method's index in `METHOD_ORDER`. Unknown methods sort last."""
    generic_name = strip_shot_count(method_name)
    return METHOD_ORDER.index(generic_name) if generic_name in METHOD_ORDER else len(METHOD_ORDER)


def _infer_xprompt_method_name(config: FlatConfig) -> str:
    train_value = config.get("model.templates.train")
    train_values = train_value if isinstance(train_value, list) else [train_value]
    train_templates = {str(template).strip() for template in train_values}
    template_text = " ".join([*train_templates, str(config.get("model.templates.test"))])
    shot_count = config.get("model.shots")
    shot_label = f"{shot_count}-shot" if shot_count and "{examples}" in template_text else None

    if config.get("model.lora_rank"):
        return f"author LoRA, {shot_label}" if shot_label else "author LoRA"
    if not config["model.word_length"]:
        if shot_label:
            return f"retrieved {shot_label}" if config.get("model.retrieval") else shot_label
        if "{author}" in template_text:
            return "named author"
        return NO_PROMPT if train_templates == {""} else "fixed prompt"

    augmentation = (bool(config.get("model.template_augmentation")), bool(config.get("model.content_augmentation")))
    method_name = "prompt tuning" if train_templates == {"{word}"} else METHOD_NAME_BY_AUGMENTATION[augmentation]
    if config.get("model.kv_prefix_length"):
        method_name += " with KV prefix"
    if config.get("model.rewrite_share") and config.get("model.class_path") == "TransferModule":
        method_name = "X-Prompt, trained to rewrite"
    return f"{method_name}, {shot_label}" if shot_label else method_name
