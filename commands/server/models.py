"""Loads the served imaginary words and PROPS tasks, which share one copy of the backbone's weights."""

import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from commands.cli.model_arguments import expand_path, load_model
from commands.server.schema import ChatRequest, RequestError
from xprops.backbone.base import Backbone
from xprops.backbone.causal import CausalBackbone
from xprops.backbone.decoding import DecodingConfig, merge_decoding_configs
from xprops.backbone.fingerprint import fingerprints_match
from xprops.backbone.kv_prefixes import insert_prefix_tokens
from xprops.backbone.tokens import TokenizedExample
from xprops.errors import XPropsError, format_list
from xprops.export import ModelExport, read_export
from xprops.props.model import AdaptedModel
from xprops.props.tasks import resolve_task
from xprops.seeding import derive_seed
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import WordReference


class PreparedPrompt(NamedTuple):
    """A request's input to its model.

    Args:
        content: A `Prompt` for a word, or an `Example` for a task.
        token_ids: The backbone's input.
        decoder_length: The number of decoder positions before the first generated token.
    """

    content: Any
    token_ids: list[int]
    decoder_length: int


class ServedModel:
    """An imaginary word or PROPS task, selected by name. Instances with the same `model` can share a batch.

    Args:
        model: The loaded X-Prompt or PROPS model.
        name: The name of the word or task in `model`.
        decoding: The default decoding config of its run.
    """

    def __init__(self, model: Any, name: str, decoding: DecodingConfig) -> None:
        self.model = model
        self.name = name
        self.decoding = decoding
        self.context_length: int = model.backbone.max_position_embeddings or sys.maxsize

    def prepare_prompt(self, request: ChatRequest) -> PreparedPrompt:
        """Validate and tokenize the request's messages, as plain text. It runs between two steps of another batch."""
        raise NotImplementedError

    def derive_choice_seed(self, seed: int, choice_index: int, prompt: PreparedPrompt) -> int:
        """Return a sampling seed. For choice_index=0, it equals the seed that `model.generate` derives from `seed`."""
        raise NotImplementedError

    def generate_batch(
        self, prompts: Sequence[PreparedPrompt], seeds: Sequence[int], configs: Sequence[DecodingConfig]
    ) -> None:
        """Generate after each prompt, with its seed and config. The generation callbacks receive the outputs."""
        raise NotImplementedError


class ServedWord(ServedModel):
    model: XPrompt

    def prepare_prompt(self, request: ChatRequest) -> PreparedPrompt:
        if request.conditions:
            message = f"model={request.model!r} is an imaginary word, which has no conditions. Remove them."
            raise RequestError(400, message, "conditions", "unsupported_parameter")
        prompt = self.model.build_prompt([message.model_dump() for message in request.messages], word=self.name)
        with torch.no_grad():
            ids_by_word, word_inputs = self.model.words([WordReference.from_name(self.name)])
        (token_ids,) = self.model.prompt_tokenizer.encode_prompts([prompt], ids_by_word.__getitem__)
        (example,), _ = insert_prefix_tokens([TokenizedExample(token_ids, [])], word_inputs)
        return PreparedPrompt(prompt, example.prompt_ids, len(example.prompt_ids))

    def derive_choice_seed(self, seed: int, choice_index: int, prompt: PreparedPrompt) -> int:
        return derive_seed(seed, choice_index)

    def generate_batch(
        self, prompts: Sequence[PreparedPrompt], seeds: Sequence[int], configs: Sequence[DecodingConfig]
    ) -> None:
        self.model.generate_from_prompts([prompt.content for prompt in prompts], seeds, merge_decoding_configs(configs))


class ServedTask(ServedModel):
    model: AdaptedModel

    def prepare_prompt(self, request: ChatRequest) -> PreparedPrompt:
        if request.guidance_scale not in (None, 1):
            message = f"guidance_scale={request.guidance_scale} applies to X-Prompt words only. Remove it."
            raise RequestError(400, message, "guidance_scale", "unsupported_parameter")
        roles = [message.role for message in request.messages]
        if roles != ["user"]:
            message = (
                f"model={request.model!r} is a PROPS task, which takes one user message, but the roles are"
                f' {format_list(roles)}. Pass an instruction as conditions={{"instruction": ...}}.'
            )
            raise RequestError(400, message, "messages", "invalid_value")
        task = resolve_task(self.model.tasks, self.name, request.conditions)
        example = task.build_example(request.messages[0].content, request.conditions, None)
        (source_ids,) = self.model.backbone.tokenizer.encode([self.model.method.source_of(example)])
        if len(source_ids) > self.model.max_source_tokens:  # `generate` would truncate it, with a warning
            message = (
                f"The source has {len(source_ids)} tokens, which exceeds the run's"
                f" max_source_tokens={self.model.max_source_tokens}. Shorten the message."
            )
            raise RequestError(400, message, "messages", "context_length_exceeded")
        (tokenized_example,) = self.model.tokenize_examples([example])
        is_causal = isinstance(self.model.backbone, CausalBackbone)
        decoder_ids = tokenized_example.prompt_ids if is_causal else tokenized_example.decoder_start_ids
        return PreparedPrompt(example, tokenized_example.prompt_ids, len(decoder_ids))

    def derive_choice_seed(self, seed: int, choice_index: int, prompt: PreparedPrompt) -> int:
        return derive_seed(derive_seed(seed, choice_index) if choice_index else seed, prompt.token_ids)

    def generate_batch(
        self, prompts: Sequence[PreparedPrompt], seeds: Sequence[int], configs: Sequence[DecodingConfig]
    ) -> None:
        self.model.generate_outputs([prompt.content for prompt in prompts], merge_decoding_configs(configs, seeds))


def load_served_models(sources: Sequence[str], options: Namespace) -> dict[str, ServedModel]:
    """Load runs, exports or hub repositories with the options of `add_model_loading_arguments`.

    Returns:
        Each word and task by its name or, if several sources have that name, by "DIRECTORY/NAME".
    """
    exports = [read_export(source) for source in sources]
    for export in exports:
        _validate_export(export, exports[0])
    name_counts = Counter(name for export in exports for name in _get_word_or_task_names(export))
    served_models: dict[str, ServedModel] = {}
    shared_backbone = None
    for group in _group_exports(exports):
        group_sources = [export.source_name for export in group]
        if shared_backbone is None:
            model = load_model(group_sources, options)
            shared_backbone = model.backbone
        else:
            model = _load_with_shared_weights(group_sources, options, shared_backbone, sources[0])
        served_class = ServedWord if isinstance(model, XPrompt) else ServedTask
        for export in group:
            for name in _get_word_or_task_names(export):
                served_name = name if name_counts[name] == 1 else f"{_get_directory_name(export)}/{name}"
                if served_name in served_models:
                    raise XPropsError(
                        f"Two sources would be served as {served_name!r}. Pass {export.source_name} once,"
                        " or rename its directory."
                    )
                served_models[served_name] = served_class(model, name, DecodingConfig(**export.config["decoding"]))
    return served_models


def _get_word_or_task_names(export: ModelExport) -> list[str]:
    return [entry["name"] for entry in export.config["words" if export.model_type == XPrompt.model_type else "tasks"]]


def _get_directory_name(export: ModelExport) -> str:
    directory = expand_path(export.source_name).resolve()
    return directory.parent.name if directory.name == "export" else directory.name


def _validate_export(export: ModelExport, first_export: ModelExport) -> None:
    if not fingerprints_match(export.backbone["fingerprint"], first_export.backbone["fingerprint"]):
        raise XPropsError(
            f"{export.source_name} and {first_export.source_name} were trained on different backbones"
            f" ({export.backbone['name']} and {first_export.backbone['name']}). Start one server for each."
        )
    if not all(entry["length"] for entry in export.config.get("words", [])):
        raise XPropsError(f"{export.source_name} is a baseline without word embeddings. Pass a run that has words.")


def _group_exports(exports: Sequence[ModelExport]) -> list[list[ModelExport]]:
    """Group the X-Prompt exports that can be merged into one model. Each PROPS export is a separate group."""
    groups: list[list[ModelExport]] = []
    for export in exports:
        group = next((group for group in groups if all(_can_merge(export, member) for member in group)), None)
        if group is None:
            groups.append([export])
        else:
            group.append(export)
    return groups


def _can_merge(first_export: ModelExport, second_export: ModelExport) -> bool:
    if not first_export.model_type == second_export.model_type == XPrompt.model_type:
        return False
    first_authors, second_authors = (
        {entry["author"] for entry in export.config["words"]} for export in (first_export, second_export)
    )
    return (
        _get_prompt_format(first_export) == _get_prompt_format(second_export)
        and set(_get_word_or_task_names(first_export)).isdisjoint(_get_word_or_task_names(second_export))
        and first_authors.isdisjoint(second_authors)
    )


def _get_prompt_format(export: ModelExport) -> tuple[Any, ...]:
    config = export.config
    return config["chat"], config.get("multiline", False), config.get("system_prompt"), config["templates"]["train"][0]


def _load_with_shared_weights(
    sources: Sequence[str], options: Namespace, shared_backbone: Backbone, shared_source: str
) -> XPrompt | AdaptedModel:
    """Load a model whose frozen weights are the tensors of `shared_backbone`.

    It has separate modules, so that the hooks and adapters of one run do not affect another.
    """
    if shared_backbone.backbone_config.quantization:
        raise XPropsError(
            f"{sources[0]} cannot share the quantized backbone of {shared_source}."
            " Pass --dtype to serve it unquantized, or start one server for each."
        )
    overrides = {"device": "cpu", "dtype": str(shared_backbone.dtype).removeprefix("torch.")}
    model = load_model(sources, Namespace(**vars(options) | overrides))
    if model.backbone.is_trainable or shared_backbone.is_trainable:
        raise XPropsError(
            f"{sources[0]} and {shared_source} cannot share a backbone, since one of them fine-tuned its weights."
            " Start one server for each."
        )
    shared_weights = _get_frozen_weights(shared_backbone)
    for name, weight in _get_frozen_weights(model.backbone).items():
        weight.data = shared_weights[name].data
    return model.to(shared_backbone.device)


def _get_frozen_weights(backbone: Backbone) -> dict[str, torch.nn.Parameter]:
    # PEFT moves an adapted layer's weights to its attribute `base_layer`.
    parameters = backbone.model.named_parameters()
    return {name.replace(".base_layer", ""): weight for name, weight in parameters if not weight.requires_grad}
