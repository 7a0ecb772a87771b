import json
import sys

import pytest

import xprops
from commands.main import main
from tests.runs.conftest import read_jsonl, run_expecting_error
from xprops.terminal import escape_control_characters
from xprops.xprompt.model import XPrompt

WORD_NAMES = ["baker", "sailor", "star_gazer"]


@pytest.fixture
def run_generate(capsys):
    def run_and_read_stdout(*arguments):
        capsys.readouterr()
        main(["generate", *map(str, arguments)])
        return capsys.readouterr().out

    return run_and_read_stdout


def write_rows(directory, rows):
    path = directory / "prompts.jsonl"
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\r\n" for row in rows), "utf-8-sig")
    return path


def test_jsonl_rows_preserve_fields_and_messages_are_tokenized_literally(finished_runs, run_generate, tmp_path):
    message = "sea<br><sailor>"
    rows = [
        {"id": 2**70, "prompt": "As <baker>:", "tags": ["é"]},
        {"id": "007", "message": message, "word": "baker"},
        {"id": None, "messages": [{"role": "user", "content": message}]},
        {"message": message, "prompt": "As <baker>:"},
    ]
    run_generate(
        finished_runs["xprompt"], "--file", write_rows(tmp_path, rows), "--output", tmp_path / "out.jsonl", "--greedy"
    )
    escaped_message = r"sea\<br>\<sailor>"
    prompts = [
        "As <baker>:",
        f"{escaped_message}\n\nThe style of <baker> is clear in the following text:",
        escaped_message,
        f"{escaped_message}\n\nAs <baker>:",
    ]
    texts = xprops.load(finished_runs["xprompt"]).generate(prompts, top_p=None)
    assert read_jsonl(tmp_path, "out") == [
        row | {"generated_text": text} for row, text in zip(rows, texts, strict=True)
    ]


@pytest.mark.parametrize(
    ("invalid_row", "expected_message"),
    [
        ("{not json", "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({"id": 2}, 'no "prompt"'),
        ({"prompt": 5}, "must be a string"),
        ({"prompt": "As <nobody>:"}, "not a known word"),
        ({"prompt": "sea " * 5000}, "max_position_embeddings"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "sea", "generated_text": "mine"}, "would replace"),
        ({"messages": [{"role": "user"}]}, '"content"'),
    ],
)
def test_invalid_row_is_reported_and_other_rows_are_generated(
    finished_runs, tmp_path, capsys, invalid_row, expected_message
):
    path = write_rows(tmp_path, [{"prompt": "As <baker>:"}, invalid_row, {"prompt": "As <sailor>:"}])
    options = ["--file", path, "--output", tmp_path / "out.jsonl", "--seed=1"]
    assert "1 of 3 prompts failed" in run_expecting_error("generate", finished_runs["xprompt"], *options)
    first_row, failed_row, last_row = read_jsonl(tmp_path, "out")
    assert expected_message in failed_row["generation_error"]
    assert f"line 2: {failed_row['generation_error']}" in capsys.readouterr().err
    texts = xprops.load(finished_runs["xprompt"]).generate(["As <baker>:", "sea", "As <sailor>:"], seed=1)
    assert [first_row["generated_text"], last_row["generated_text"]] == texts[::2]


def test_existing_output_is_not_overwritten(finished_runs, tmp_path):
    path = write_rows(tmp_path, [{"prompt": "sea"}])
    content = path.read_bytes()
    assert "exists" in run_expecting_error("generate", finished_runs["xprompt"], "--file", path, "--output", path)
    assert path.read_bytes() == content


def test_wildcard_generates_with_each_word_and_without_word(finished_runs, run_generate):
    lines = run_generate(finished_runs["xprompt"], "As <*>:", "--seed=2").removesuffix("\n").split("\n")
    assert [line[:12].strip() for line in lines] == [*(f"<{name}>" for name in WORD_NAMES), "no word"]
    model = xprops.load(finished_runs["xprompt"])
    expected = [model.generate(prompt, seed=2) for prompt in (*(f"As <{name}>:" for name in WORD_NAMES), "As someone:")]
    assert [line[14:] for line in lines] == list(map(escape_control_characters, expected))


@pytest.mark.parametrize("model_type", ["xprompt", "props"])
def test_samples_differ_and_require_sampling(finished_runs, run_generate, tmp_path, model_type):
    arguments = [finished_runs[model_type], "--file", write_rows(tmp_path, [{"prompt": "sea"}]), "--num_samples=3"]
    instruction_arguments = ["--instruction=copy"] if model_type == "props" else []
    rows = [
        json.loads(line)
        for line in run_generate(*arguments, *instruction_arguments, "--top_p=1", "--seed=1").splitlines()
    ]
    assert [row["sample_index"] for row in rows] == [0, 1, 2]
    assert len({row["generated_text"] for row in rows}) == 3
    assert "requires sampling" in run_expecting_error("generate", *arguments, "--greedy")


def test_props_rows_use_per_row_conditions(finished_runs, run_generate, tmp_path):
    rows = [{"source": "sea ship", "instruction": "copy"}, {"source": "sea", "conditions": {"instruction": "reverse"}}]
    stdout = run_generate(finished_runs["props"], "--file", write_rows(tmp_path, rows))
    model = xprops.load(finished_runs["props"])
    expected = [model.generate("sea ship", {"instruction": "copy"}), model.generate("sea", {"instruction": "reverse"})]
    assert [json.loads(line)["generated_text"] for line in stdout.splitlines()] == expected


def test_terminal_output_is_streamed_and_matches_piped_output(finished_runs, run_generate, monkeypatch):
    arguments = [finished_runs["xprompt"], "As <baker>:", "--seed=4"]
    expected = run_generate(*arguments)
    text_chunks = []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(sys.stdout, "write", text_chunks.append)
    run_generate(*arguments)
    assert "".join(text_chunks) == expected
    assert len(list(filter(str.strip, text_chunks))) > 1


def test_line_breaks_are_preserved_and_multiple_outputs_have_headers(finished_runs, run_generate, monkeypatch):
    monkeypatch.setattr(XPrompt, "generate_from_prompts", lambda _self, prompts, *_: ["a\n\nb"] * len(prompts))
    assert run_generate(finished_runs["xprompt"], "sea") == "a\n\nb\n"
    expected = "==> prompt 1 <==\na\n\nb\n\n==> prompt 2 <==\na\n\nb\n\n"
    assert run_generate(finished_runs["xprompt"], "sea", "ship") == expected
