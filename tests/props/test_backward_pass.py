import pytest

from tests.props.conftest import EXAMPLES
from xprops.baselines import Adapter
from xprops.props.generator import Props


@pytest.mark.parametrize("make_method", [lambda: Props(layers=[-1], width=32), lambda: Adapter(layers=[-1])])
@pytest.mark.parametrize("family", ["bart", "llama"])
def test_backward_pass_skips_blocks_below_lowest_adapted_layer(make_adapted_model, family, make_method):
    model = make_adapted_model(family, make_method()).train()
    requires_grad = []

    def record_output(_block, _inputs, output):
        requires_grad.append((output[0] if isinstance(output, tuple) else output).requires_grad)

    for _, _, block in model.backbone.iter_blocks():
        block.register_forward_hook(record_output)
    model(EXAMPLES, 0)
    # Every block of an encoder-decoder's decoder depends on the adapted encoder.
    assert requires_grad == ([False, True, True, True] if family == "bart" else [False, True])
