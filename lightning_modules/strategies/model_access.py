"""The strategies' access to the model."""

from lightning.pytorch.strategies import Strategy

from xprops.base_model import PromptedModel


class PromptedModelStrategy(Strategy):
    """A mixin for strategies whose LightningModule is a `PromptModule`."""

    @property
    def prompted_model(self) -> PromptedModel:
        assert self.lightning_module is not None
        model = self.lightning_module.prompted_model
        assert isinstance(model, PromptedModel)
        return model
