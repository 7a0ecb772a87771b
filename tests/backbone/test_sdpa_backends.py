import torch

from xprops.backbone import attention
from xprops.backbone.tokens import TokenizedExample


def test_sdpa_runs_without_cudnn_and_matches_eager_attention(make_backbone, monkeypatch):
    backbone = make_backbone("llama")
    examples = [TokenizedExample([5, 6], [7, 8, 9])]
    expected_nll = backbone(examples).nll
    original_sdpa = torch.nn.functional.scaled_dot_product_attention
    cudnn_flags = []

    def record_cudnn_flag(*args, **kwargs):
        cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled())
        return original_sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_cudnn_flag)
    monkeypatch.setattr(attention, "MAX_EAGER_SCORES_PER_HEAD", 0)
    torch.testing.assert_close(backbone(examples).nll, expected_nll)
    assert cudnn_flags == [False, False]
    assert torch.backends.cuda.cudnn_sdp_enabled()  # other models in the process are unaffected
