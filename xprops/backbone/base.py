"""The interface of causal and encoder-decoder backbones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from xprops.backbone.architecture import Architecture, Feature
from xprops.backbone.attention import AttentionOverrides
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig, GeneratedText
from xprops.backbone.families import AttentionType, get_max_position_embeddings
from xprops.backbone.fingerprint import compute_fingerprint
from xprops.backbone.stacks import Stack
from xprops.backbone.tokens import PlainTextTokenizer, TokenizedExample
from xprops.errors import XPropsError

type BatchPreparer = Callable[[Sequence[int]], None]

EXCERPT_CHARACTERS = 60  # the maximum length of a text excerpt in an error message


class SequenceScores(NamedTuple):
    """The scores of a batch's targets. Each tensor has shape (batch_size,).

    Args:
        nll: The negative log-likelihood, summed over the target's tokens.
        num_correct: The number of target tokens that have the highest logit.
        num_tokens: The number of target tokens.
    """

    nll: Tensor
    num_correct: Tensor
    num_tokens: Tensor


class AttentionModuleInfo(NamedTuple):
    """An attention module, with its position in the model and the shape of its keys and values."""

    kind: AttentionType
    layer_idx: int
    module: nn.Module
    num_key_value_heads: int
    head_dim: int
    value_dim: int


class Backbone(nn.Module):
    """A pretrained model and its tokenizer. Calling it scores targets after prompts.

    Args:
        model: The Hugging Face model. Its parameters are frozen here.
        tokenizer: The Hugging Face tokenizer.
        backbone_config: The config that they were loaded from.
        architecture: The model's structure.
        dtype: The compute dtype.
        is_trainable: A method trains the model's weights, so dropout is enabled in training mode.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        backbone_config: BackboneConfig,
        architecture: Architecture,
        dtype: torch.dtype,
        *,
        is_trainable: bool = False,
    ) -> None:
        super().__init__()
        self.model = model.requires_grad_(False).eval()
        self.tokenizer = PlainTextTokenizer(tokenizer)
        model.generation_config.eos_token_id = self.tokenizer.eos_token_id
        model.generation_config.pad_token_id = self.tokenizer.eos_token_id
        self.language_codes: list[str] = []  # empty unless the tokenizer has language tokens
        self.backbone_config = backbone_config
        self.dtype = dtype
        self.is_trainable = is_trainable
        self.label_smoothing = 0.0  # applies in training mode only
        self.attention_overrides = AttentionOverrides()
        self.config = model.config.get_text_config()
        self.architecture = architecture
        self.fingerprint = compute_fingerprint(model)
        self.vocab_size, self.embedding_dim = model.get_input_embeddings().weight.shape
        self.output_vocab_size = getattr(self.config, "decoder_vocab_size", None) or self.config.vocab_size  # Marian
        self.max_position_embeddings = get_max_position_embeddings(self.config)

    def add_special_tokens(
        self, source_ids: list[int], target_ids: list[int], languages: tuple[str, str] | None
    ) -> TokenizedExample:
        """Add the model's special tokens to a source and its target. `languages` has their language codes."""
        raise NotImplementedError

    def encode_targets(self, targets: Sequence[str]) -> list[list[int]]:
        """Return the token ids of each target, without special tokens."""
        return self.tokenizer.encode(targets, is_target=True)

    def encode_pairs(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        languages: Sequence[tuple[str, str] | None],
        max_source_tokens: int,
    ) -> list[TokenizedExample]:
        """Tokenize sources and targets, truncate the sources, and add the model's special tokens."""
        encoded_pairs = zip(self.tokenizer.encode(sources), self.encode_targets(targets), languages, strict=True)
        return [
            self.add_special_tokens(source_ids[:max_source_tokens], target_ids, language_pair)
            for source_ids, target_ids, language_pair in encoded_pairs
        ]

    def forward(self, examples: Sequence[TokenizedExample]) -> SequenceScores:
        """Score each example's target after its prompt."""
        raise NotImplementedError

    def compute_hidden_states(self, examples: Sequence[TokenizedExample]) -> tuple[Tensor, Tensor]:
        """Run the model on the prompts only.

        Returns:
            The last hidden states, (batch_size, seq_length, hidden_size), and the attention mask,
            (batch_size, seq_length).
        """
        raise NotImplementedError

    def generate(
        self,
        examples: Sequence[TokenizedExample],
        decoding: DecodingConfig,
        seeds: Sequence[int],
        prepare_batch: BatchPreparer | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Return the texts of `generate_outputs`."""
        return [output.text for output in self.generate_outputs(examples, decoding, seeds, prepare_batch, **kwargs)]

    def generate_outputs(
        self,
        examples: Sequence[TokenizedExample],
        decoding: DecodingConfig,
        seeds: Sequence[int],
        prepare_batch: BatchPreparer | None = None,
    ) -> list[GeneratedText]:
        """Generate a continuation of each prompt.

        Args:
            examples: The prompts. Their targets are ignored.
            decoding: The decoding config.
            seeds: One sampling seed per example. May be empty unless `decoding` samples.
            prepare_batch: Called with indices into `examples` before the model runs on exactly those examples.

        Returns:
            The outputs, in the order of `examples`.
        """
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.model.train(mode and self.is_trainable)
        return self

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def autocast(self, enabled: bool = True) -> AbstractContextManager[Any]:
        """Return a context that runs float32 parameters in the backbone's compute dtype."""
        return torch.autocast(self.device.type, self.dtype, enabled=enabled and self.dtype != torch.float32)

    def embed_tokens(self, input_ids: Tensor) -> Tensor:
        """Map token ids, (...), to input embeddings, (..., embedding_dim)."""
        return self.model.get_input_embeddings()(input_ids)

    def get_decoder(self) -> Any:
        """Return the module that maps token ids to the last hidden states."""
        return self.model.get_submodule(self.architecture.stacks[-1].path)

    def require_feature(self, feature: Feature) -> None:
        """Raise `XPropsError` with the reason, unless the model supports `feature`."""
        self.architecture.require(feature, self.backbone_config.name)

    def iter_blocks(self) -> Iterator[tuple[Stack, int, nn.Module]]:
        """Yield (stack, layer_idx, block) for each Transformer block."""
        for stack in self.architecture.stacks:
            for layer_idx, block in enumerate(self.model.get_submodule(stack.blocks)):
                yield stack, layer_idx, block

    def get_attention_modules(self) -> list[AttentionModuleInfo]:
        """Return the modules whose attention accepts an `AttentionOverride`, in the order of `iter_blocks`."""
        return [
            AttentionModuleInfo(
                spec.kind,
                spec.layer_idx,
                self.model.get_submodule(spec.path),
                spec.num_key_value_heads,
                spec.head_dim,
                spec.value_dim,
            )
            for spec in self.architecture.attention_specs
        ]

    def validate_sequence_length(self, length: int, description: str, token_ids: Sequence[int] = ()) -> None:
        """Raise `XPropsError`, quoting the start of `token_ids`, if `length` exceeds max_position_embeddings."""
        if not self.max_position_embeddings or length <= self.max_position_embeddings:
            return
        (text,) = self.tokenizer.decode([[token_id for token_id in token_ids if token_id >= 0]])
        excerpt = f", starting {text.strip()[:EXCERPT_CHARACTERS]!r}," if text.strip() else ""
        raise XPropsError(
            f"{description}{excerpt} has {length} tokens, which exceeds max_position_embeddings="
            f"{self.max_position_embeddings} of {self.backbone_config.name}. Shorten the input."
        )
