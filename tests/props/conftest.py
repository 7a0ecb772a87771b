import pytest
import torch

from tests.helpers.tiny_models import make_task_rows
from xprops.backbone.config import BackboneConfig
from xprops.backbone.decoding import DecodingConfig
from xprops.props.model import AdaptedModel
from xprops.props.tasks import infer_task_defaults
from xprops.records import Example

EXAMPLES = [
    Example(
        source,
        target,
        {"instruction": task, **({"type": source} if index else {})},
        task,
        ("en", "de" if index % 2 else "fr"),
    )
    for index, (source, target, task) in enumerate(make_task_rows(4))
]


@pytest.fixture
def make_adapted_model(tiny_model_path):
    """Return a factory of tiny adapted models, with noise of `perturbation_std` on their trainable parameters."""

    def build_model(family, method, *, perturbation_std=0.0, **backbone_kwargs):
        torch.manual_seed(0)
        backbone_config = BackboneConfig(tiny_model_path(family), **{"dtype": "float32"} | backbone_kwargs)
        model = AdaptedModel(
            backbone_config, torch.device("cpu"), method, infer_task_defaults(EXAMPLES), DecodingConfig(6), 32, 16
        )
        for parameter in model.get_trainable_parameters().values():
            parameter.data += perturbation_std * torch.randn_like(parameter)
        return model.eval()

    return build_model
