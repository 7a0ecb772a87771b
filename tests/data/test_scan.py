import gzip
import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.readers.scan import ACTION_BY_TOKEN, parse_command, read_commands, read_scan
from datamodules.readers.scan_grammar import generate_commands
from datamodules.scan import ScanDataModule
from xprops.errors import XPropsError

PUBLISHED_SPLIT_SIZES = {
    "add_jump": (14_670, 7_706),
    "add_turn_left": (21_890, 1_208),
    "length": (16_990, 3_920),
    "around_right": (15_225, 4_476),
    "jump_around_right": (18_528, 1_173),
    "opposite_right": (15_225, 4_476),
    "right": (15_225, 4_476),
}
COMMAND_LINES = [
    "IN: walk OUT: I_WALK",
    "IN: run OUT: I_RUN",
    "IN: look left OUT: I_TURN_LEFT I_LOOK",
    "IN: jump OUT: I_JUMP",
]


def get_sources_by_split(corpus):
    return {split: [example.source for example in examples] for split, examples in corpus.splits.items()}


def get_split_sizes(corpus):
    return [len(corpus.splits[split]) for split in ("train", "validation", "test")]


def test_simple_split_is_generated_with_20_percent_test_split():
    corpus = ScanDataModule().read()
    examples = {example.source: example for split in corpus.splits.values() for example in split}
    assert get_split_sizes(corpus) == [15_892, 836, 4_182]
    assert len(examples) == 20_910
    example = examples["jump opposite left after walk right twice"]
    assert example.target == "turn right walk turn right walk turn left turn left jump"
    assert list(example.conditions) == ["instruction", "command"]
    assert example.conditions["command"] == example.source


def test_validation_excludes_primitive_command():
    sources = get_sources_by_split(ScanDataModule(split="add_jump", validation_share=0.99).read())
    assert sources["train"].count("jump") == 1_467
    assert not any("jump" in source for source in sources["validation"])
    assert set(sources["train"]).isdisjoint(sources["validation"])


def test_template_split_counts_omitted_commands():
    assert ScanDataModule(split="right").read().dropped == {"in no split": 1_209}


def test_grammar_matches_published_commands(shared_data):
    assert Counter(generate_commands()) == Counter(read_commands(shared_data / "scan" / "tasks.txt.gz"))


@pytest.mark.parametrize("split", PUBLISHED_SPLIT_SIZES)
def test_rules_match_published_splits(shared_data, split):
    generated_commands = [(split_name, command) for split_name, command in read_scan(None, split) if split_name]
    assert Counter(generated_commands) == Counter(read_scan(str(shared_data / "scan"), split))
    assert Counter(split_name for split_name, _ in generated_commands) == dict(
        zip(("train", "test"), PUBLISHED_SPLIT_SIZES[split], strict=True)
    )


def test_mcd_index_and_text_files_agree(shared_data):
    indexed_corpus = ScanDataModule(str(shared_data / "scan"), "mcd2").read()
    text_file_sources = get_sources_by_split(ScanDataModule(str(shared_data / "scan" / "mcd_split"), "mcd2").read())
    assert get_split_sizes(indexed_corpus) == [8_365, 1_046, 1_045]
    assert set(get_sources_by_split(indexed_corpus)["test"]) == set(text_file_sources["test"])
    assert set(get_sources_by_split(indexed_corpus)["train"]) == {
        *text_file_sources["train"],
        *text_file_sources["validation"],
    }


def test_mcd_index_finds_tasks_file_in_parent_directory(tmp_path):
    (tmp_path / "tasks.txt.gz").write_bytes(gzip.compress("\n".join(COMMAND_LINES).encode()))
    index_path = tmp_path / "scan-splits" / "mcd1.json"
    index_path.parent.mkdir()
    index_path.write_text(json.dumps({"trainIdxs": [3], "devIdxs": [0], "testIdxs": [2]}))
    corpus = ScanDataModule(str(index_path), "mcd1").read()
    assert get_sources_by_split(corpus) == {"train": ["jump"], "validation": ["walk"], "test": ["look left"]}
    assert corpus.dropped == {"in no split": 1}

    index_path.write_text(json.dumps({"trainIdxs": [4], "devIdxs": [0], "testIdxs": [2]}))
    with pytest.raises(XPropsError, match="lists lines that"):
        ScanDataModule(str(index_path), "mcd1").read()


def test_mcd_without_path_raises():
    with pytest.raises(XPropsError, match=r"--data\.path.*mcd3\.json"):
        ScanDataModule(split="mcd3").read()


def test_files_of_other_split_raise(tmp_path):
    for split_name in ("train", "test"):
        (tmp_path / f"tasks_{split_name}_length.txt").write_text("\n".join(COMMAND_LINES))
    with pytest.raises(XPropsError, match=r"simple split; found .*tasks_train_length\.txt.*--data\.split"):
        ScanDataModule(str(tmp_path)).read()


def test_empty_file_or_invalid_line_error_names_location(tmp_path):
    (tmp_path / "tasks.txt").touch()
    with pytest.raises(XPropsError, match=r"tasks\.txt is empty"):
        ScanDataModule(str(tmp_path)).read()
    (tmp_path / "tasks.txt").write_text("IN: walk OUT: I_WALK\n\nIN: fly OUT: I_FLY\n")
    with pytest.raises(XPropsError, match="line 3 has the unknown action 'I_FLY'"):
        ScanDataModule(str(tmp_path)).read()


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(
    words=st.lists(st.sampled_from(["walk", "around", "left", "and"]), min_size=1),
    actions=st.lists(st.sampled_from(sorted(ACTION_BY_TOKEN)), min_size=1),
    separator=st.sampled_from([" ", "  ", "\t", "\N{NO-BREAK SPACE}"]),
)
def test_parse_command_ignores_whitespace_variants(words, actions, separator):
    command = parse_command(separator.join(["", "IN:", *words, "OUT:", *actions, ""]), "location")
    assert command.text == " ".join(words)
    assert command.actions == tuple(action[2:].lower().replace("_", " ") for action in actions)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from(["IN:", "OUT:", "I_RUN", "run", " "]) | st.text(max_size=3)).map(" ".join))
def test_parse_command_returns_command_or_single_line_error(line):
    try:
        command = parse_command(line, "location")
    except XPropsError as error:
        assert str(error).startswith("location") and "\n" not in str(error)
    else:
        assert command.text and command.actions
