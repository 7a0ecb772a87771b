"""The interfaces between LightningModules, DataModules, strategies and callbacks, which do not import each other."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypedDict, runtime_checkable

from torch import Tensor

from xprops.base_model import PromptedModel
from xprops.records import RewritePair
from xprops.xprompt.rewriting.substitutes import Substitute


class InferenceMapper(Protocol):
    """Applies a batched function to items on all ranks together, and returns every result on every rank."""

    def __call__[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]: ...


class RecordResult(TypedDict):
    """The evaluation of one record, as JSON values.

    Attributes:
        row: The record's line in predictions.jsonl, or None if only its likelihood was computed.
        scores: Values that metrics aggregate, by name. For a likelihood: the fields of `SequenceScores`.
    """

    row: dict[str, Any] | None
    scores: dict[str, list[float]]


class DataModuleProtocol(Protocol):
    """The DataModule interface that modules and callbacks use.

    Attributes:
        multiline: Whether X-Prompt texts retain their line breaks, and so end in EOS instead of a newline.
    """

    batch_tokens: int
    multiline: bool

    @property
    def cpu_micro_batch_tokens(self) -> int: ...

    @property
    def splits(self) -> dict[str, list[Any]]: ...

    def set_model(self, model: PromptedModel) -> None:
        """Set the model whose tokenizer counts tokens. Called in `setup`, before any loader is built."""

    def prepare_records(self, map_inference: InferenceMapper) -> None:
        """Run the stages that require the model on its device, such as keyword extraction. Called on all ranks."""


class VoicesDataModuleProtocol(DataModuleProtocol, Protocol):
    def find_substitutes(self, sentences: Sequence[str], map_inference: InferenceMapper) -> list[list[Substitute]]:
        """Return the frozen backbone's substitutes for the words of each sentence. Called on all ranks."""


class TransferDataModuleProtocol(DataModuleProtocol, Protocol):
    source: str
    target: str

    @property
    def rewrites(self) -> dict[str, list[RewritePair]]: ...


class ModuleProtocol(Protocol):
    """The LightningModule interface that callbacks use.

    Attributes:
        step_loss: This rank's contribution to the loss of the last optimizer step.
        monitor: The name of the metric that selects the best checkpoint.
        mode: "min" or "max": which values of `monitor` are better.
        restored_results: Results by record index from an interrupted evaluation, which are not computed again.
        batch_results: This rank's results for the last evaluation batch, by record index.
    """

    prompted_model: Any
    has_trainable_parameters: bool
    step_loss: Tensor
    monitor: str
    mode: str
    restored_results: dict[int, RecordResult]
    batch_results: dict[int, RecordResult]

    @property
    def datamodule(self) -> DataModuleProtocol: ...

    @property
    def split(self) -> str: ...

    @property
    def metric_prefix(self) -> str: ...

    def get_metrics(self) -> dict[str, float]: ...

    def map_inference[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]: ...

    def log_dict(self, dictionary: Mapping[str, float], *, rank_zero_only: bool = False) -> None: ...


class XPromptModuleProtocol(ModuleProtocol, Protocol):
    authors: list[str]
    prompt_builder: Any


@runtime_checkable
class ShardingStrategy(Protocol):
    """A strategy with collectives in forward and backward passes, so the pass count must be equal on all ranks.

    Attributes:
        shards_weights: Whether each rank holds only a shard of the backbone's blocks.
        optimizer_layout: The hardware that the optimizer state is specific to, or None if it is portable.
    """

    @property
    def shards_weights(self) -> bool: ...

    @property
    def optimizer_layout(self) -> str | None: ...

    def synchronize_inference(self) -> AbstractContextManager[None]:
        """A context that all ranks enter together, and in which each may run any number of forward passes."""
