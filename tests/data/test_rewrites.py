import pytest

from datamodules.readers.rewrites import read_rewrites
from datamodules.transfer import TransferDataModule
from xprops.errors import XPropsError
from xprops.records import RewritePair

GYAFC_FILES = {
    "train/informal": "hiya\n\nlol\n",
    "train/formal": "Hello.\nYes.\n\n",
    **{
        f"{split}/{file_name}": text
        for split in ("tune", "test")
        for file_name, text in {
            "informal": "gotta go",
            "formal.ref0": "I must go.",
            "formal.ref1": "I have to leave.",
            "formal": "Thank you.\nIndeed.",
            "informal.ref0": "thx\nyep",
        }.items()
    },
}


@pytest.fixture
def read_files(tmp_path):
    def write_and_read_files(contents, source, target):
        for relative_path, text in contents.items():
            (tmp_path / relative_path).parent.mkdir(exist_ok=True)
            (tmp_path / relative_path).write_text(text)
        return read_rewrites(str(tmp_path), source=source, target=target)

    return write_and_read_files


def test_gyafc_held_out_splits_have_multiple_references(read_files):
    held_out_pairs = [RewritePair("gotta go", ("I must go.", "I have to leave."))]
    assert read_files(GYAFC_FILES, "informal", "formal") == (
        {"train": [RewritePair("hiya", ("Hello.",))], "validation": held_out_pairs, "test": held_out_pairs},
        {"empty source": 1, "no reference": 1},
    )


def test_gyafc_supports_reverse_direction(read_files):
    splits, _ = read_files(GYAFC_FILES, "formal", "informal")
    assert splits["test"] == [RewritePair("Thank you.", ("thx",)), RewritePair("Indeed.", ("yep",))]


def test_file_names_assign_split_and_style(read_files):
    contents = {"train.new.tok": "you", "train.old.tok": "thou", "valid.new.tok": "has", "valid.old.tok": "hath"}
    expected = {"train": [RewritePair("you", ("thou",))], "validation": [RewritePair("has", ("hath",))]}
    assert read_files(contents, "new", "old") == (expected, {})


def test_numbered_columns_are_read_as_references(read_files):
    content = "Rude\tkind1\tkind2\tkindness\ngo\t\tPlease go.\t1\nno\tNo, thanks.\tSorry.\t2\nugh\t\t\t3\n"
    expected = [RewritePair("go", ("Please go.",)), RewritePair("no", ("No, thanks.", "Sorry."))]
    assert read_files({"pairs.tsv": content}, "rude", "kind") == ({"train": expected}, {"no reference": 1})


def test_table_file_names_assign_splits(read_files):
    splits, _ = read_files({"train.csv": "a,b\n1,2", "pairs_dev.csv": "a,b\n3,4"}, "a", "b")
    assert splits == {"train": [RewritePair("1", ("2",))], "validation": [RewritePair("3", ("4",))]}


@pytest.mark.parametrize(
    ("contents", "source", "target", "message"),
    [
        (GYAFC_FILES, "casual", "formal", r"--data\.source"),
        (GYAFC_FILES, "informal", "polite", r"--data\.target"),
        (GYAFC_FILES, "formal", "Formal", "two different styles"),
        ({"a": "1\n2", "b": "1"}, "a", "b", "equal line counts"),
        ({"t.csv": "a,b\n1,2"}, "a", "c", r"no c column; found a, b.*--data\.target=b"),
    ],
)
def test_invalid_input_error_names_cause(read_files, contents, source, target, message):
    with pytest.raises(XPropsError, match=message):
        read_files(contents, source, target)


@pytest.mark.parametrize(
    ("directory", "source", "target", "expected_counts"),
    [
        ("shakespeare_modern", "modern", "original", {"train": 18395, "validation": 1218, "test": 1462}),
        ("paradetox", "toxic", "neutral", {"train": 11927}),
    ],
)
def test_sample_corpora_match_published_counts(shared_data, directory, source, target, expected_counts):
    splits, dropped_counts = read_rewrites(str(shared_data / directory), source=source, target=target)
    assert ({split: len(rewrites) for split, rewrites in splits.items()}, dropped_counts) == (expected_counts, {})


@pytest.mark.parametrize(
    ("file_stem", "expected_split"),
    [("training", "train"), ("development", "validation"), ("tune", "validation"), ("testing", "test")],
)
def test_split_names_match_task_tables(read_files, file_stem, expected_split):
    assert read_files({f"{file_stem}.a": "1", f"{file_stem}.b": "2"}, "a", "b") == (
        {expected_split: [RewritePair("1", ("2",))]},
        {},
    )


def test_file_name_with_two_splits_is_rejected(read_files):
    with pytest.raises(XPropsError, match=r"several splits \(test, train\)"):
        read_files({"test_corpus.train.a": "1", "test_corpus.train.b": "2"}, "a", "b")


@pytest.mark.parametrize(
    "file_name_template", ["easy.{}.txt", "easy{}.txt", "easy_{}.txt", "easy.ref{}.txt", "easy.txt.{}"]
)
def test_numbered_files_are_read_as_references(read_files, file_name_template):
    contents = {
        "test.hard.txt": "commence",
        f"test.{file_name_template.format(0)}": "start",
        f"test.{file_name_template.format(1)}": "begin",
    }
    assert read_files(contents, "hard", "easy") == ({"test": [RewritePair("commence", ("start", "begin"))]}, {})


def test_split_column_and_reference_lists_are_read(read_files):
    content = '{"a": "1", "b": ["2", "3"], "split": "train"}\n{"a": "4", "b": ["5"], "split": "test"}'
    expected = {"train": [RewritePair("1", ("2", "3"))], "test": [RewritePair("4", ("5",))]}
    assert read_files({"pairs.jsonl": content}, "a", "b") == (expected, {})


def test_missing_style_columns_are_suggested_together(read_files):
    contents = {"pairs.csv": "id,rude,kind\n1,go,please go"}
    with pytest.raises(XPropsError, match=r"--data\.source=rude --data\.target=kind\."):
        read_files(contents, "informal", "formal")
    assert read_files(contents, "rude", "kind") == ({"train": [RewritePair("go", ("please go",))]}, {})


def test_reference_order_follows_column_numbers(read_files):
    assert read_files({"pairs.csv": "b10,a,b2\nlast,1,first"}, "a", "b") == (
        {"train": [RewritePair("1", ("first", "last"))]},
        {},
    )


def test_training_pair_that_differs_from_test_pair_in_punctuation_is_dropped(tmp_path):
    rows = ["a,b,split", "走吧！,请出发,train", "好的,可以,train", "不行,不可以,dev", "走吧。,我们出发吧,test"]
    (tmp_path / "pairs.csv").write_text("\n".join(rows), encoding="utf-8")
    corpus = TransferDataModule(str(tmp_path), "a", "b").read()
    assert ([text.text for text in corpus.splits["train"]], corpus.dropped) == (["可以"], {"duplicate": 1})
