import json
from collections import Counter
from itertools import combinations

import pytest

from datamodules.europarl import DIRECTIONS, EuroparlDataModule
from datamodules.readers import bitexts
from datamodules.readers.tables import Table
from xprops.errors import XPropsError


def write_parallel_files(corpus_directory, language, indices):
    for language_code in (language, "en"):
        (corpus_directory / f"europarl-v7.{language}-en.{language_code}").write_text(
            "".join(f"{language_code} {index}\n" for index in indices)
        )


def list_examples(corpus):
    return [example for split in corpus.splits.values() for example in split]


def assert_no_sentence_in_two_splits(corpus):
    sentence_sets = [
        {text for example in split for text in (example.source, example.target)} for split in corpus.splits.values()
    ]
    assert all(
        first_set and second_set and first_set.isdisjoint(second_set)
        for first_set, second_set in combinations(sentence_sets, 2)
    )


@pytest.fixture
def corpus_directory(tmp_path):
    write_parallel_files(tmp_path, "de", range(100))
    write_parallel_files(tmp_path, "fr", range(119, 19, -1))
    return tmp_path


def test_missing_language_pair_is_joined_through_english(corpus_directory):
    corpus = EuroparlDataModule(str(corpus_directory), ["en-fr", "de-fr", "de-en"]).read()
    assert Counter(example.task for example in list_examples(corpus)) == {"en-fr": 100, "de-fr": 80, "de-en": 100}
    assert corpus.dropped == {"no translation through English": 20}
    for example in list_examples(corpus):
        assert (example.source[:2], example.target[:2]) == example.languages == tuple(example.task.split("-"))
        assert example.source[3:] == example.target[3:]
    assert {example.task: example.conditions for example in list_examples(corpus)}["de-fr"] == {
        "instruction": "Translate German to French"
    }
    assert_no_sentence_in_two_splits(corpus)


def test_repeated_translation_does_not_leak(corpus_directory):
    (corpus_directory / "europarl-v7.de-en.de").write_text("".join(f"de {index % 50}\n" for index in range(100)))
    corpus = EuroparlDataModule(str(corpus_directory), ["en-de", "de-en", "fr-de"], test_share=0.2).read()
    assert corpus.dropped["also in a held-out split"] > 0
    assert len(list_examples(corpus)) + corpus.dropped.total() == 300
    assert_no_sentence_in_two_splits(corpus)


def test_held_out_direction_appears_only_in_unchanged_test_split(corpus_directory):
    zero_shot_corpus = EuroparlDataModule(
        str(corpus_directory), ["fr-en", "en-de"], held_out=["fr-de"], test_share=0.2
    ).read()
    tasks_by_split = {
        split: {example.task for example in examples} for split, examples in zero_shot_corpus.splits.items()
    }
    assert (
        tasks_by_split["train"]
        == tasks_by_split["validation"]
        == {"fr-en", "en-de"}
        == tasks_by_split["test"] - {"fr-de"}
        != tasks_by_split["test"]
    )
    assert len(list_examples(zero_shot_corpus)) + zero_shot_corpus.dropped.total() == 300
    full_corpus = EuroparlDataModule(str(corpus_directory), ["fr-en", "en-de", "fr-de"], test_share=0.2).read()
    assert full_corpus.splits["test"] == zero_shot_corpus.splits["test"]


def test_blank_line_drops_pair_and_preserves_alignment(tmp_path):
    (tmp_path / "talks.en").write_text("one\n\nthree\nthree\n")
    (tmp_path / "talks.de").write_text("eins\nzwei\ndrei\ndrei\n", newline="\r\n")
    corpus = EuroparlDataModule(str(tmp_path), ["en-de"]).read()
    assert {(example.source, example.target) for example in list_examples(corpus)} == {
        ("one", "eins"),
        ("three", "drei"),
    }
    assert corpus.dropped == {"blank line": 1, "repeated pair": 1}


def test_tsv_uses_file_name_or_header_language_order_and_preserves_quotes(tmp_path):
    (tmp_path / "train.fr-en.tsv").write_text('"Oui\t"Yes\tspeaker 1\nNon"\tNo"\tspeaker 2\n')
    (tmp_path / "test.fr-en.tsv").write_text("EN\tFR\nThanks\tMerci\n")
    corpus = EuroparlDataModule(str(tmp_path), ["en-fr"], validation_share=0).read()
    sentence_pairs = {
        split: [(example.source, example.target) for example in examples] for split, examples in corpus.splits.items()
    }
    assert sentence_pairs == {
        "train": [('"Yes', '"Oui'), ('No"', 'Non"')],
        "validation": [],
        "test": [("Thanks", "Merci")],
    }


def test_hub_dataset_reads_ten_directions_from_five_configs(monkeypatch):
    requested_configs = []

    def mock_read_hub_dataset(name, config):
        requested_configs.append(config)
        rows = [
            [json.dumps({language_code: f"{language_code} {index}" for language_code in config.split("-")})]
            for index in range(40)
        ]
        return {"train": Table(name, ["translation"], rows)}

    monkeypatch.setattr(bitexts, "read_hub_dataset", mock_read_hub_dataset)
    corpus = EuroparlDataModule().read()
    assert sorted(requested_configs) == ["de-en", "de-es", "de-fr", "en-fr", "es-fr"]
    assert {example.task for example in corpus.splits["test"]} == set(DIRECTIONS)
    assert all((example.source[:2], example.target[:2]) == example.languages for example in list_examples(corpus))
    assert_no_sentence_in_two_splits(corpus)


def test_invalid_direction_or_files_raise(corpus_directory):
    with pytest.raises(XPropsError, match=r"no fr-es text.* de-en, en-fr\..*--data\.directions"):
        EuroparlDataModule(str(corpus_directory)).read()
    with pytest.raises(XPropsError, match="'en_fr' is not a direction"):
        EuroparlDataModule(str(corpus_directory), ["en_fr"])
    with pytest.raises(XPropsError, match="directory that contains both languages"):
        EuroparlDataModule(str(corpus_directory / "europarl-v7.de-en.de"), ["en-de"]).read()
    (corpus_directory / "europarl-v7.de-en.de").write_text("de 0\n")
    with pytest.raises(XPropsError, match="equal line counts"):
        EuroparlDataModule(str(corpus_directory), ["en-de"]).read()


def test_europarl_sample_has_three_directions(shared_data):
    corpus = EuroparlDataModule(str(shared_data / "europarl" / "v7-lowercased"), ["en-de", "en-fr", "de-fr"]).read()
    assert len(list_examples(corpus)) + corpus.dropped.total() == 3 * 8_000
    assert sum(example.task == "de-fr" for example in list_examples(corpus)) > 7_300
    assert not any("&apos;" in example.target for example in list_examples(corpus))
    assert_no_sentence_in_two_splits(corpus)


def test_europarl_sample_blank_line_count(shared_data):
    assert EuroparlDataModule(str(shared_data / "europarl" / "v7-head"), ["en-fr"]).read().dropped["blank line"] == 6
