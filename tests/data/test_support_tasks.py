import json
from collections import Counter

import pytest

from datamodules.readers import hub
from datamodules.readers.mentions import find_shared_mentions, split_news_sentences
from datamodules.readers.tables import Table
from datamodules.support_tasks import INSTRUCTIONS, SupportTasksDataModule
from datamodules.xsum import XSumDataModule
from xprops.errors import XPropsError

KEY_SENTENCE = "The bridge over the Wye was opened by Acme Steel."
SUMMARY = "A bridge over the Wye has been opened by Acme Steel in Spring."
MRPC_HEADER = "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n"


@pytest.fixture
def datamodule_kwargs(tmp_path):
    rows = [
        {"document": f"Crowds of {index} came. {KEY_SENTENCE} It rained.", "summary": SUMMARY} for index in range(40)
    ]
    (tmp_path / "news.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "mrpc").mkdir()
    (tmp_path / "mrpc" / "readme.txt").write_text("About these files.")
    (tmp_path / "mrpc" / "msr_train.txt").write_text(
        f'{MRPC_HEADER}1\t1\t2\t"Go," I said.\tI said go.\n0\t3\t4\tA\tB\n'
    )
    (tmp_path / "mrpc" / "msr_test.txt").write_text(f"{MRPC_HEADER}1\t5\t6\tIt is big.\tIt is large.\n")
    return {"path": str(tmp_path / "news.jsonl"), "paraphrases": str(tmp_path / "mrpc"), "test_share": 0.25}


def test_zero_shot_trains_on_support_tasks_and_tests_on_target(datamodule_kwargs):
    corpus = SupportTasksDataModule(**datamodule_kwargs).read()
    train_examples, validation_examples, test_examples = corpus.splits.values()
    assert {(example.task, example.conditions["instruction"], example.target) for example in train_examples} == {
        ("extract", "extractive summarization", KEY_SENTENCE),
        ("understand", "entity answering", "Wye, Acme Steel"),
        ("paraphrase", "abstractive paraphrase", "I said go."),
    }
    assert "xsum" not in {example.task for example in validation_examples}
    assert test_examples == XSumDataModule(datamodule_kwargs["path"], test_share=0.25).read().splits["test"]
    assert {example.source for example in test_examples}.isdisjoint(
        example.source for example in train_examples + validation_examples
    )
    assert (len(train_examples + validation_examples + test_examples), corpus.dropped) == (42, {"not a paraphrase": 1})


def test_few_shot_sets_are_nested_and_share_zero_shot_test_set(datamodule_kwargs):
    zero_shot_corpus, five_shot_corpus, twenty_shot_corpus = (
        SupportTasksDataModule(**datamodule_kwargs, shots=shots).read() for shots in (0, 5, 20)
    )
    assert five_shot_corpus.splits["test"] == twenty_shot_corpus.splits["test"] == zero_shot_corpus.splits["test"]
    assert five_shot_corpus.splits["train"] == twenty_shot_corpus.splits["train"][:5]
    assert Counter(example.task for split in five_shot_corpus.splits.values() for example in split) == {
        "xsum": 5 + 2 + 10
    }
    assert five_shot_corpus.dropped == {"beyond the shots": 23}
    with pytest.raises(XPropsError, match="only 28 training examples"):
        SupportTasksDataModule(**datamodule_kwargs, shots=50).read()


def test_detailed_instructions_apply_to_topic_target(datamodule_kwargs):
    corpus = SupportTasksDataModule(**datamodule_kwargs, target="topic_cnndm", instructions="detailed").read()
    instructions_by_task = {
        example.task: example.conditions["instruction"] for split in corpus.splits.values() for example in split
    }
    assert instructions_by_task == {task: text for task, text in INSTRUCTIONS["detailed"].items() if task != "xsum"}
    assert {example.conditions["topic"] for example in corpus.splits["test"]} <= {"Wye", "Acme Steel"}


@pytest.mark.parametrize("target_task", ["xsum", "topic_cnndm"])
@pytest.mark.parametrize("support_task", ["extract", "paraphrase", "understand"])
def test_detailed_target_instruction_shares_phrase_with_support_task(target_task, support_task):
    words = INSTRUCTIONS["detailed"][support_task].split()
    assert any(
        " ".join(words[start_index : start_index + 5]) in INSTRUCTIONS["detailed"][target_task]
        for start_index in range(len(words) - 4)
    )


def test_paraphrases_default_to_hub_dataset(datamodule_kwargs, monkeypatch):
    def mock_read_hub_dataset(name, config, *_):
        assert (name, config) == ("nyu-mll/glue", "mrpc")
        row_by_split = {
            "train": ["Hi.", "Hello.", "1"],
            "validation": ["Bye.", "Farewell.", "1"],
            "test": ["A", "B", "-1"],
        }
        return {split: Table(name, ["sentence1", "sentence2", "label"], [row]) for split, row in row_by_split.items()}

    monkeypatch.setattr(hub, "read_hub_dataset", mock_read_hub_dataset)
    corpus = SupportTasksDataModule(datamodule_kwargs["path"]).read()
    assert [corpus.splits[split][-1].target for split in ("train", "validation")] == ["Hello.", "Farewell."]
    assert corpus.dropped == {"paraphrase label is not 0 or 1": 1}


def test_missing_paraphrases_error_names_option(datamodule_kwargs, tmp_path):
    with pytest.raises(XPropsError, match=r"does not exist.*--data\.paraphrases"):
        SupportTasksDataModule(datamodule_kwargs["path"], paraphrases=str(tmp_path / "absent")).read()


def test_titles_and_initials_do_not_end_sentences():
    assert split_news_sentences('Dr. Who met the U.S. Navy. "Run!" They ran.') == [
        "Dr. Who met the U.S. Navy.",
        '"Run!"',
        "They ran.",
    ]


def test_sentence_initial_capitalized_word_is_not_mention():
    article = "Hong Kong grew on Monday. Trade with Iranian firms rose, said the Bank of Chile."
    assert find_shared_mentions(article, "Trade in Hong Kong rose on Monday, as in Iran and Chile.") == [
        "Hong Kong",
        "Chile",
    ]


def test_xsum_and_mrpc_record_counts_sum_to_input_count(shared_data):
    path = shared_data / "xsum" / "xsum-1000.jsonl.gz"
    corpus = SupportTasksDataModule(str(path), paraphrases=str(shared_data / "mrpc")).read()
    assert sum(map(len, corpus.splits.values())) + corpus.dropped.total() == 1_000 + 4_076 + 1_725
    assert corpus.dropped["not a paraphrase"] == 1_901
    assert min(Counter(example.task for example in corpus.splits["train"]).values()) > 300
    assert all(example.target in example.source for example in corpus.splits["train"] if example.task == "extract")
