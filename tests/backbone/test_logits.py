import pytest
import torch

from xprops.backbone.decoding import DecodingConfig
from xprops.backbone.tokens import TokenizedExample


@pytest.mark.parametrize("beams", [1, 2])
def test_bfloat16_logit_tie_is_resolved_in_float32(make_backbone, beams):
    backbone = make_backbone("llama", dtype="bfloat16")
    lm_head = backbone.model.lm_head
    first_token_id, second_token_id = backbone.tokenizer.hf_tokenizer.convert_tokens_to_ids(["a", "e"])
    lm_head.weight.zero_()
    lm_head.weight[[first_token_id, second_token_id], 0] = 20
    lm_head.register_forward_pre_hook(lambda _, inputs: (torch.ones_like(inputs[0]),))
    for token_id, expected in ((first_token_id, "a"), (second_token_id, "e")):
        lm_head.weight[:, 1] = 0
        lm_head.weight[token_id, 1] = 0.01  # 20.01 rounds to 20 in bfloat16
        assert backbone.generate([TokenizedExample([5, 6], [])], DecodingConfig(1, beams), ()) == [expected]
    assert lm_head(torch.ones(1, 1, 32, dtype=torch.bfloat16)).dtype == torch.bfloat16
