import pytest

from commands.main import main
from tests.data.style_files import write_files
from tests.data.test_multiline import make_document
from tests.runs.conftest import read_jsonl
from xprops.xprompt.model import XPrompt


@pytest.fixture
def fit_documents(tiny_model_path, tmp_path):
    contents = {f"ida/{seed}.txt": make_document(seed, paragraph_count=14) for seed in range(6)}
    corpus_directory = write_files(tmp_path / "corpus", contents)

    def fit_model(*overrides, max_tokens=4):
        arguments = [
            "--config=configs/xprompt_custom.yaml",
            *overrides,
            f"--model.backbone.name={tiny_model_path('opt')}",
            "--model.backbone.dtype=float32",
            f"--model.decoding.max_tokens={max_tokens}",
            f"--data.path={corpus_directory}",
            "--data.keywords=null",
            "--trainer.max_steps=1",
            "--trainer.accelerator=cpu",
            f"--trainer.default_root_dir={tmp_path / 'run'}",
        ]
        main(["fit", *arguments])
        return tmp_path / "run"

    return fit_model


def find_tested_document_seeds(output_directory):
    """Return the seed of each document whose full text appears in predictions.jsonl."""
    characters = "".join("".join(row["text"].split()) for row in read_jsonl(output_directory))
    return [seed for seed in range(6) if "".join(make_document(seed, 14).split()) in characters]


@pytest.mark.slow
def test_k_shot_scores_documents_longer_than_context(fit_documents):
    assert len(find_tested_document_seeds(fit_documents("--config=configs/method/k_shot.yaml"))) == 1


@pytest.mark.slow
def test_training_samples_are_truncated(fit_documents, monkeypatch):
    token_limits = set()

    def record_token_limit(_model, prompts, _seeds, decoding):
        token_limits.add(decoding.max_tokens)
        return [""] * len(prompts)

    monkeypatch.setattr(XPrompt, "generate_from_prompts", record_token_limit)
    fit_documents(max_tokens=4000)
    assert token_limits == {512}


@pytest.mark.slow
def test_changed_chunk_size_and_split_exclude_training_documents(fit_documents):
    run_directory = fit_documents()
    main(["test", f"--config={run_directory}/config.yaml", "--data.test_share=0.6", "--data.max_characters=400"])
    (output_directory,) = run_directory.glob("test-*")
    tested_seeds = find_tested_document_seeds(output_directory)
    # Four of the six documents are trained on, so at most two of the four in the new test split remain.
    assert 1 <= len(tested_seeds) <= 2
    assert sum(not row.get("is_continued") for row in read_jsonl(output_directory)) == len(tested_seeds)
