"""A training step never synchronizes the host with the device.

The meta device substitutes for a GPU: it runs the accelerator code paths, and reading a tensor's value raises an error.
"""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from tests.helpers.tiny_models import CAUSAL
from tests.props.conftest import EXAMPLES, make_adapted_model  # noqa: F401
from tests.props.test_methods import METHODS
from xprops.backbone.decoding import DecodingConfig
from xprops.xprompt.model import XPrompt
from xprops.xprompt.prompts import parse_prompt
from xprops.xprompt.templates import Templates


class NoBlockingCopies(TorchFunctionMode):
    """Raises `AssertionError` on a blocking host-to-device copy, which is also a host sync."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        is_blocking_copy = function in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor) or (
            function is torch.Tensor.to and args[0].is_cpu and not kwargs.get("non_blocking")
        )
        assert not (is_blocking_copy and result.is_meta), f"{function.__name__} made a blocking host-to-device copy."
        return result


@pytest.fixture(autouse=True)
def disable_autocast(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # autocast rejects the meta device


def assert_step_has_no_sync(model, compute_loss):
    model.to("meta").train()
    with NoBlockingCopies():
        compute_loss().backward()
    assert all(parameter.grad.is_meta for parameter in model.get_trainable_parameters().values())


@pytest.mark.parametrize("family", CAUSAL)
def test_xprompt_step_has_no_host_sync(make_backbone, family):
    model = XPrompt(make_backbone(family), Templates(), DecodingConfig())
    model.add_authors(["sailor", "baker"], 2, "John")
    assert_step_has_no_sync(
        model, lambda: model([parse_prompt("As <sailor>:"), parse_prompt("<baker>")], ["the sea", "bread"]).nll.sum()
    )


@pytest.mark.parametrize("method_name", [method_name for method_name in METHODS if method_name != "fft"])
@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
def test_props_step_has_no_host_sync(make_adapted_model, family, method_name):  # noqa: F811
    model = make_adapted_model(family, METHODS[method_name]())
    assert_step_has_no_sync(
        model, lambda: model(EXAMPLES, 0).nll.sum() + model.method.penalty(model.backbone, ["copy", "reverse"])
    )
