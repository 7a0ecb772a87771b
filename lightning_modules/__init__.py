"""The LightningModules, which define the training and evaluation steps of each model type."""

from lightning_modules.props import PropsModule
from lightning_modules.transfer import TransferModule
from lightning_modules.xprompt import XPromptModule

__all__ = ["PropsModule", "TransferModule", "XPromptModule"]
