"""Conditions as sequences of vectors. A condition that repeats within a batch is embedded once."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from xprops.backbone.base import Backbone
from xprops.backbone.devices import copy_to_device
from xprops.backbone.tokens import TokenizedExample, pad
from xprops.seeding import hash_json


class ConditionBatch(NamedTuple):
    """Distinct conditions from one encoder.

    Args:
        hidden_states: Right-padded, (num_conditions, seq_length, width).
        lengths: The number of tokens in each condition.
        keys: An identifier of each condition, which seeds its Gumbel noise.
    """

    hidden_states: Tensor
    lengths: list[int]
    keys: Sequence[str]

    @property
    def attention_mask(self) -> Tensor:
        """Boolean, (num_conditions, seq_length)."""
        attention_mask = torch.arange(self.hidden_states.shape[1]) < torch.tensor(self.lengths)[:, None]
        return copy_to_device(attention_mask, self.hidden_states.device)


class ConditionGroup(NamedTuple):
    """A `ConditionBatch`, and for each example the indices of its conditions in that batch."""

    conditions: ConditionBatch
    indices_by_example: list[list[int]]


class TextConditionEncoder(nn.Module):
    """Frozen token embeddings plus positions, without which "English to French" would equal its reverse."""

    def __init__(self, embedding_dim: int, output_dim: int, max_tokens: int) -> None:
        super().__init__()
        self.project = nn.Linear(embedding_dim, output_dim)
        self.positions = nn.Parameter(torch.randn(max_tokens, output_dim) * 0.5)

    def forward(self, backbone: Backbone, texts: Sequence[str]) -> ConditionBatch:
        # With a leading space, the first word is tokenized as it is inside a sentence.
        encoded_texts = backbone.tokenizer.encode([" " + text for text in texts])
        sequences = [token_ids[: len(self.positions)] or [0] for token_ids in encoded_texts]
        input_ids, _ = pad(sequences, backbone.device)
        embeddings = _normalize_embeddings(backbone.embed_tokens(input_ids))
        hidden_states = self.project(embeddings) + self.positions[: input_ids.shape[1]]
        return ConditionBatch(hidden_states, [len(token_ids) for token_ids in sequences], texts)


class HiddenStateConditionEncoder(nn.Module):
    """The unadapted backbone's last hidden states over the source (PROPS, footnote 1), average-pooled to max_tokens."""

    def __init__(self, hidden_size: int, output_dim: int, max_tokens: int) -> None:
        super().__init__()
        self.project = nn.Linear(hidden_size, output_dim)
        self.max_tokens = max_tokens

    def forward(self, backbone: Backbone, sources: Sequence[TokenizedExample]) -> ConditionBatch:
        with torch.no_grad():
            hidden_states, _ = backbone.compute_hidden_states(sources)
        lengths = [min(len(source.prompt_ids), self.max_tokens) for source in sources]
        pooled_states = [
            nn.functional.adaptive_avg_pool1d(sequence[: len(source.prompt_ids)].float().T, length).T
            for sequence, source, length in zip(hidden_states, sources, lengths, strict=True)
        ]
        padded_states = nn.utils.rnn.pad_sequence(pooled_states, batch_first=True)
        return ConditionBatch(
            self.project(_normalize_embeddings(padded_states)).float(),
            lengths,
            [hash_json(source.prompt_ids) for source in sources],
        )


def _normalize_embeddings(embeddings: Tensor) -> Tensor:
    """Apply layer normalization, since embedding scales differ between models by a factor of hundreds."""
    return nn.functional.layer_norm(embeddings.float(), embeddings.shape[-1:])
