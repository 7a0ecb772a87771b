"""The methods that PROPS is compared with: those of the paper's Table 2, LoRA and the MAM adapter."""

from xprops.baselines.adapter import Adapter, AdapterPlusPlus
from xprops.baselines.ca_mtl import CaMtl
from xprops.baselines.full_tuning import FullTuning
from xprops.baselines.lora import Lora
from xprops.baselines.mam import Mam
from xprops.baselines.prefix import Prefix, PrefixPlusPlus
from xprops.baselines.transformer import SharedTransformerPrompt, TransformerPrompt

__all__ = [
    "Adapter",
    "AdapterPlusPlus",
    "CaMtl",
    "FullTuning",
    "Lora",
    "Mam",
    "Prefix",
    "PrefixPlusPlus",
    "SharedTransformerPrompt",
    "TransformerPrompt",
]
