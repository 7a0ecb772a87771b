"""The batch that DataModules pass to modules and callbacks."""

from collections.abc import Sequence


class MicroBatch[Record]:
    """One rank's records for one forward pass. Not a dataclass, since Lightning would traverse that for tensors.

    Args:
        records: The records. May be empty.
        indices: The index of each record in its split.
        loss_scale: Multiplies the summed loss, so that the mean over micro-batches is the mean over target tokens.
        seed: Seeds this step's random sampling, together with each record's `identity_key`.

    Attributes:
        next_batch: The loader's next batch, for prefetching. None at the end of an epoch.
    """

    def __init__(self, records: Sequence[Record], indices: Sequence[int], loss_scale: float, seed: int) -> None:
        self.records = records
        self.indices = indices
        self.loss_scale = loss_scale
        self.seed = seed
        self.next_batch: MicroBatch[Record] | None = None
