import pytest
import torch

from xprops.xprompt.nearest_tokens import find_nearest_tokens


@pytest.mark.parametrize("count", [0, 3, 10_000])
def test_nearest_tokens_match_cosine_similarity_of_each_word(make_backbone, load_reference_model, count):
    backbone = make_backbone("llama")
    vocab_embeddings = load_reference_model("llama").get_input_embeddings().weight
    mean_embedding = vocab_embeddings.mean(0)
    word_embeddings = [vocab_embeddings[300:302], vocab_embeddings[[backbone.bos_token_id]]] * 65  # two chunks
    nearest_tokens = find_nearest_tokens(backbone, word_embeddings, count)

    for word_embedding, actual in zip(word_embeddings, nearest_tokens, strict=True):
        similarities = torch.cosine_similarity(
            vocab_embeddings - mean_embedding, word_embedding.mean(0) - mean_embedding
        )
        token_similarities = zip(backbone.tokenizer.token_strings, similarities.tolist(), strict=True)
        expected = sorted((item for item in token_similarities if item[0]), key=lambda item: -item[1])[:count]
        assert [token for token, _ in actual[:3]] == [token for token, _ in expected[:3]]
        assert [value for _, value in actual] == pytest.approx([value for _, value in expected], abs=1e-5)
