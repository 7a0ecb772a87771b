import json
import re
import shlex

import pytest
from jsonargparse import ArgumentParser

from datamodules.caching import corpus_cache
from datamodules.readers import hub
from datamodules.readers.tables import Table
from datamodules.tables import TableDataModule, TaskSpec
from xprops.errors import XPropsError
from xprops.records import Example


def write_file(path, text):
    path.write_text(text)
    return str(path)


def get_sources_by_split(corpus):
    return {split: [example.source for example in examples] for split, examples in corpus.splits.items()}


def test_cells_are_preserved_and_columns_become_conditions(tmp_path):
    path = write_file(
        tmp_path / "replies.csv",
        'Mail;Reply;Tone;Split\n007;NA;warm;train\n"a\r\n  b";"&amp; ${x}";;Dev\nc;null;dry;test\nd;;dry;test\n',
    )
    corpus = TableDataModule(path, "mail", "reply", "Answer it", ["tone"]).read()
    assert corpus.splits == {
        "train": [Example("007", "NA", {"instruction": "Answer it", "tone": "warm"})],
        "validation": [Example("a\n  b", "&amp; ${x}", {"instruction": "Answer it"})],
        "test": [Example("c", "null", {"instruction": "Answer it", "tone": "dry"})],
    }
    assert corpus.dropped == {"no target": 1}


def test_instruction_column_overrides_option_and_is_first_condition(tmp_path):
    path = write_file(tmp_path / "a.csv", "source,target,tone,Instruction\na,b,dry,Shorten\nc,d,dry,\n")
    datamodule = TableDataModule(path, instruction="Edit", condition_columns=["tone", "Instruction"])
    conditions_by_source = {
        example.source: list(example.conditions.items())
        for split in datamodule.read().splits.values()
        for example in split
    }
    assert conditions_by_source == {
        "a": [("instruction", "Shorten"), ("tone", "dry")],
        "c": [("instruction", "Edit"), ("tone", "dry")],
    }


def test_examples_with_same_source_share_split(tmp_path):
    rows = [{"input": f"text {index % 20}", "output": f"take {index}"} for index in range(60)]
    corpus = TableDataModule(write_file(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows))), test_share=0.25).read()
    assert [len(split) for split in corpus.splits.values()] == [42, 3, 15]
    assert not corpus.dropped


def test_file_names_assign_splits(tmp_path):
    for split_name in ("train", "val", "test"):
        write_file(tmp_path / f"{split_name}.tsv", f"source\ttarget\n{split_name}\tx\n")
    write_file(tmp_path / "README.md", "About these files.")
    corpus = TableDataModule(str(tmp_path)).read()
    assert get_sources_by_split(corpus) == {"train": ["train"], "validation": ["val"], "test": ["test"]}
    assert corpus.notes == ["Skipped files that are not tables: README.md."]


def test_config_tasks_inherit_defaults_and_cross_task_leaks_are_removed(tmp_path):
    german_path = write_file(tmp_path / "a.csv", "en,target,split\none,eins,train\ntwo,zwei,train\nsix,sechs,test\n")
    french_path = write_file(tmp_path / "b.csv", "en,fr,split\nten,dix,train\none,un,test\n")
    tasks = [
        {"name": "de", "instruction": "To German"},
        {
            "name": "fr",
            "instruction": "To French",
            "path": french_path,
            "target_column": "fr",
            "languages": ["en", "fr"],
        },
    ]
    parser = ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(TableDataModule, "data")
    config = parser.parse_object(
        {"data": {"path": german_path, "source_column": "en", "validation_share": 0, "tasks": tasks}}
    )
    corpus = parser.instantiate(config).data.read()
    assert get_sources_by_split(corpus) == {"train": ["two", "ten"], "validation": [], "test": ["six", "one"]}
    assert corpus.splits["test"][1] == Example("one", "un", {"instruction": "To French"}, "fr", ("en", "fr"))
    assert corpus.dropped == {"also in a held-out split": 1}


def test_hub_dataset_splits_are_preserved(monkeypatch):
    def mock_read_hub_dataset(name, config, *_):
        return {split: Table(name, ["question", "answer"], [[f"{config} {split}", "x"]]) for split in ("train", "test")}

    monkeypatch.setattr(hub, "read_hub_dataset", mock_read_hub_dataset)
    corpus = TableDataModule("owner/quiz", hub_config="easy", validation_share=0).read()
    assert get_sources_by_split(corpus) == {"train": ["easy train"], "validation": [], "test": ["easy test"]}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("body,target\na,b", {}, r"no source column; found body, target\. Pass --data\.source_column"),
        ("source,target\na,b", {"condition_columns": ["tone"]}, r"no tone column.*--data\.condition_columns"),
        ("source,target\na,b", {"condition_columns": ["target"]}, "leaks the target"),
        ("source,target,split\na,b,fold1", {}, "invalid value 'fold1'"),
        ("source,target\na,", {}, r"no row with both .*dropped: 1 no target"),
        ("source,target\n", {}, "a header and 0 data rows"),
        ("id,source,target\n1,,b", {}, "empty in all 1 rows. Fill it"),
        ("id,target\n1,b", {}, "no source column; found id, target. Add the missing column"),
        ("source,target\na,b", {"tasks": [TaskSpec("a"), TaskSpec("a")]}, "Several tasks are named a"),
    ],
)
def test_invalid_table_raises(tmp_path, content, options, message):
    with pytest.raises(XPropsError, match=message):
        TableDataModule(write_file(tmp_path / "a.csv", content), **options).read()


def test_paradetox_row_count(shared_data):
    corpus = TableDataModule(str(shared_data / "paradetox"), "toxic", "neutral1", "Rewrite politely").read()
    assert sum(map(len, corpus.splits.values())) + corpus.dropped.total() == 11_927


def write_records(directory, records):
    return write_file(directory / "records.jsonl", "\n".join(map(json.dumps, records)))


def read_examples(path, **options):
    return TableDataModule(path, validation_share=0, test_share=0, **options).read().splits["train"]


def make_messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "Negate", "input": "up", "output": "down"}, Example("up", "down", {"instruction": "Negate"})),
        ({"instruction": "Hum", "input": "", "output": "mm"}, Example("Hum", "mm", {"instruction": "Hum"})),
        ({"instruction": "Hum", "response": "mm"}, Example("Hum", "mm")),
        (
            {"instruction": "Negate", "input": "up", "output": "down", "text": "### Negate ### up ### down"},
            Example("up", "down", {"instruction": "Negate"}),
        ),
        ({"instruction": "Cut", "context": "a b", "response": "a"}, Example("a b", "a", {"instruction": "Cut"})),
        ({"prompt": "ping", "completion": " pong"}, Example("ping", "pong")),
        (
            {"prompt": make_messages(("user", "ping")), "completion": make_messages(("assistant", "pong"))},
            Example("ping", "pong"),
        ),
        (
            {"messages": make_messages(("system", "Reply"), ("user", [{"text": "ping"}]), ("assistant", "pong"))},
            Example("ping", "pong", {"instruction": "Reply"}),
        ),
        (
            {"messages": make_messages(("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d"))},
            Example("user: a\nassistant: b\nuser: c", "d"),
        ),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, Example("a", "b")),
        ({"source": "odd?", "target": False}, Example("odd?", "false")),
        ({"source": "price", "target": {"eur": 1.5}}, Example("price", '{"eur": 1.5}')),
        ({"source": "sort", "target": [1, 2]}, Example("sort", "[1, 2]")),
        ({"source": "quote", "target": '["a", "b"]'}, Example("quote", '["a", "b"]')),
        ({"question": "who", "answer": ["Ann", "", "she", "Ann"]}, Example("who", "Ann", extra_references=("she",))),
        (
            {"question": "who", "answers": {"text": ["Ann", "she"], "answer_start": [0, 9]}},
            Example("who", "Ann", extra_references=("she",)),
        ),
        ({"question": "who", "answers": [{"text": "Ann", "answer_start": 0}]}, Example("who", "Ann")),
        ({"source": "naÃ¯ve &gt; wise", "target": "<b>R&amp;D</b>"}, Example("naïve > wise", "<b>R&amp;D</b>")),
    ],
)
def test_common_record_layouts_are_detected(tmp_path, record, expected):
    assert read_examples(write_records(tmp_path, [record])) == [expected]


def test_empty_condition_columns_ignores_instruction_column(tmp_path):
    path = write_records(tmp_path, [{"instruction": "Negate", "input": "up", "output": "down"}])
    assert read_examples(path, source_column="input", condition_columns=[]) == [Example("up", "down")]


def test_extra_references_change_identity_key_and_round_trip_through_cache():
    single_reference_example, multi_reference_example = (
        Example("q", "a", {"tone": "dry"}),
        Example("q", "a", {"tone": "dry"}, extra_references=("b",)),
    )
    assert single_reference_example.identity_key == "default\0q\0a\0dry" != multi_reference_example.identity_key
    examples = [single_reference_example, multi_reference_example]
    serialized_columns = json.dumps(corpus_cache._records_to_columns(examples))
    assert corpus_cache._columns_to_records(json.loads(serialized_columns)) == examples


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("id,call,gist\n1,a long call,brief", {"source_column": "call"}, Example("a long call", "brief")),
        ("id,call,Our Gist\n1,call,a long gist", {}, Example("call", "a long gist")),
        ("id,text,stars,split\n7,a fine film,5,train", {}, Example("a fine film", "5")),
        ("body,summary\nhi,a long summary", {}, Example("hi", "a long summary")),
        (
            "text,tone,reply\nhi,very warm,yo",
            {"condition_columns": ["tone"]},
            Example("hi", "yo", {"tone": "very warm"}),
        ),
        ("question,context,answer\nwho,Ann left,Ann", {}, Example("Ann left", "Ann", {"question": "who"})),
        ("text,summary,answer\na,b,c", {}, Example("a", "b")),
        ("input,output,note\na,b,x\n,c,y\n,d,z", {}, Example("a", "b")),
    ],
)
def test_suggested_column_options_read_table(tmp_path, content, options, expected):
    path = write_file(tmp_path / "a.csv", content)
    with pytest.raises(XPropsError) as error:
        read_examples(path, **options)
    suggested_options = {}
    for option, quoted_value in re.findall(r"--data\.(\w+)=('[^']*'|\w+)", str(error.value)):
        (value,) = shlex.split(quoted_value)
        suggested_options[option] = json.loads(value) if option == "condition_columns" else value
    assert read_examples(path, **options | suggested_options) == [expected]


def test_column_suggestion_for_mixture_names_task(tmp_path):
    path = write_file(tmp_path / "a.csv", "text,reply\nhi,yo")
    with pytest.raises(XPropsError, match=re.escape('Set {"target_column": "reply"} in the task chat')):
        read_examples(path, tasks=[TaskSpec("chat", target_column="replies")])


def test_non_text_message_raises(tmp_path):
    path = write_records(tmp_path, [{"messages": make_messages(("user", [{"type": "image"}]), ("assistant", "a"))}])
    with pytest.raises(XPropsError, match="record 1, column messages, is not a list of text messages"):
        read_examples(path)
