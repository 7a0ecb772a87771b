"""Model loading, batching and the training loop of the baselines.

This module must also run under the older transformers that `adapters` requires.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched, count
from random import Random
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.worker import IterationTimer, Job

type TokenIds = list[int]
type CompileScope = Literal["blocks", "mlp_and_norm", "model"]

IGNORE_INDEX = -100


@dataclass(frozen=True)
class BaselineOptions:
    """The options that distinguish the tuned baseline from the default baseline.

    Attributes:
        batch_size: Examples per forward pass.
        optimized: Enable optimizations that the library's guides omit: length grouping, `logits_to_keep`, KV cache
            reuse, an untied LM head, merged embeddings and a fused optimizer.
        attention: The `attn_implementation` of transformers.
        compiled: The modules that `torch.compile` is applied to. See `compile_model`.
        cache: The KV cache for generation. "reused" is a dynamic cache that starts with the shared prompt.
    """

    batch_size: int
    optimized: bool = False
    attention: str | None = None
    compiled: CompileScope | None = None
    cache: Literal["dynamic", "static", "reused"] = "dynamic"


def load_model(auto_class: Any, job: Job, attention: str | None) -> Any:
    model = auto_class.from_pretrained(job.model_name, dtype=getattr(torch, job.dtype), attn_implementation=attention)
    return model.to(job.device).eval()


def compile_model(model: nn.Module, scope: CompileScope | None) -> None:
    """Compile `model` in place.

    Args:
        model: A transformers or PEFT model.
        scope: "blocks" compiles each transformer block, for training. "mlp_and_norm" compiles the modules that do not
            access the KV cache. "model" compiles the forward method with weight freezing. None compiles nothing.
    """
    if scope == "model":
        model.forward = torch.compile(model.forward, dynamic=True, options={"freezing": True})
    for module_name, module in model.named_modules():
        is_block = module_name.rpartition(".")[2].isdigit() and "layers" in module_name
        is_mlp_or_norm = module_name.endswith(("mlp", "norm"))
        if (scope == "blocks" and is_block) or (scope == "mlp_and_norm" and is_mlp_or_norm):
            module.compile(dynamic=True)


def pad_token_ids(
    sequences: Sequence[TokenIds], device: torch.device | str, *, padding_side: str = "right", padding_value: int = 0
) -> tuple[Tensor, Tensor]:
    """Return `input_ids` and `attention_mask`, each of shape (batch_size, max_length)."""
    tensors = [torch.tensor(token_ids, dtype=torch.long) for token_ids in sequences]
    masks = [torch.ones_like(tensor) for tensor in tensors]
    input_ids = pad_sequence(tensors, batch_first=True, padding_value=padding_value, padding_side=padding_side)
    attention_mask = pad_sequence(masks, batch_first=True, padding_side=padding_side)
    return input_ids.to(device), attention_mask.to(device)


def map_batches[Result](
    process_batch: Callable[[Sequence[int]], Sequence[Result]], lengths: list[int], options: BaselineOptions
) -> list[Result]:
    """Call `process_batch` on batches of example indices, and return the results in the examples' order."""
    indices = list(range(len(lengths)))
    if options.optimized:
        indices.sort(key=lengths.__getitem__)
    result_by_index: dict[int, Result] = {}
    for batch_indices in batched(indices, options.batch_size, strict=False):
        result_by_index.update(zip(batch_indices, process_batch(batch_indices), strict=True))
    return [result_by_index[index] for index in range(len(lengths))]


def run_training_loop(
    job: Job,
    timer: IterationTimer,
    model: nn.Module,
    compute_loss: Callable[[Sequence[int]], Tensor],
    lengths: list[int],
    options: BaselineOptions,
) -> None:
    """Train with gradient accumulation. One iteration is one epoch, and its output is the last step's loss.

    Args:
        compute_loss: Maps example indices to the mean loss over their target tokens.
        lengths: The token count of each example, for length grouping.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, job.workload["lr"], weight_decay=0, fused=options.optimized or None)
    epoch_indices = count()

    def count_target_tokens(indices: Sequence[int]) -> int:
        return sum(len(job.workload["target_ids"][index]) for index in indices)

    def run_epoch() -> list[float]:
        indices = Random(next(epoch_indices)).sample(range(len(lengths)), len(lengths))
        if options.optimized:
            indices.sort(key=lengths.__getitem__)
        for step_indices in batched(indices, job.workload["examples_per_step"], strict=False):
            losses = []
            for batch_indices in batched(step_indices, options.batch_size, strict=False):
                token_fraction = count_target_tokens(batch_indices) / count_target_tokens(step_indices)
                loss = compute_loss(batch_indices) * token_fraction
                loss.backward()
                losses.append(loss.detach())
            optimizer.step()
            optimizer.zero_grad()
        return [float(sum(losses))]

    timer.run_iterations(run_epoch)
