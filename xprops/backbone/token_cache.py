"""An in-memory cache of token ids, so that training tokenizes each string only once."""

import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from xprops.backbone.devices import DeviceLimit

# Tokenization can take half of a GPU's step, and is a negligible part of a CPU's.
MAX_TOKEN_CACHE_BYTES = DeviceLimit(cpu=20_000_000, accelerator=1_500_000_000)


class TokenCache:
    """Stores token ids by text, up to about `max_bytes`.

    It never evicts, since an epoch visits all texts equally often. Threads can therefore share it without a lock.
    """

    def __init__(self, max_bytes: int) -> None:
        self.available_bytes = max_bytes
        self._entries_by_options: dict[Hashable, dict[str, array[int]]] = defaultdict(dict)

    def get_or_encode(
        self, texts: Sequence[str], options: Hashable, encode_texts: Callable[[Sequence[str]], list[list[int]]]
    ) -> list[list[int]]:
        """Return the token ids of each text.

        Args:
            texts: The strings.
            options: Identifies the tokenizer's options in `encode_texts`.
            encode_texts: Called once, with the distinct texts that are not stored.
        """
        entries = self._entries_by_options[options]
        missing_texts = [text for text in dict.fromkeys(texts) if text not in entries]
        new_entries = {
            text: array("I", token_ids)
            for text, token_ids in zip(missing_texts, encode_texts(missing_texts), strict=True)
        }
        sequences = [(new_entries[text] if text in new_entries else entries[text]).tolist() for text in texts]
        if self.available_bytes > 0:
            entries |= new_entries
            self.available_bytes -= sum(map(sys.getsizeof, [*new_entries, *new_entries.values()]))
        return sequences
