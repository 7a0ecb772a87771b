"""The generation loop of classifier-free guidance, in which a prompt and its negative prompt share one batch."""

from typing import Any

from transformers import LogitsProcessorList

from xprops.backbone.generation import GenerationLoop
from xprops.backbone.guidance import build_guided_processors


class GuidedGenerationLoop(GenerationLoop):
    """A `GenerationLoop` in whose batches a repeated example index marks that example's negative prompt."""

    supports_guidance = True

    def _build_generate_kwargs(
        self, example_indices: list[int], num_generated: int, can_restart: bool
    ) -> dict[str, Any]:
        processors = build_guided_processors(self.decoding, example_indices, self.seeds, num_generated)
        kwargs = super()._build_generate_kwargs(example_indices, num_generated, can_restart)
        return kwargs | {"logits_processor": LogitsProcessorList([*self.logits_processors, *processors])}
