"""Runs the documentation's commands and Python examples on tiny models, and checks its links."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from commands.main import main
from tests.helpers.tiny_models import make_author_rows, make_task_rows, write_table
from xprops.props.method import Method

ROOT = Path(__file__).parents[2]
PAGE_PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK_PATTERN = re.compile(r"```(\w*)\n(.*?)```", re.DOTALL)
TINY_FAMILY_BY_BACKBONE = {"HuggingFaceTB/SmolLM2-135M": "gpt2", "facebook/bart-base": "bart"}
TINY_FIT_ARGUMENTS = [
    "--trainer.max_steps=2",
    "--model.decoding.max_tokens=4",
    *(f"--data.max_{split}=8" for split in ("train", "validation", "test")),
]


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """A working directory with the input files that the documentation's examples read."""
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "texts.csv", ["author", "text"], make_author_rows(12))
    (tmp_path / "prompts.jsonl").write_text('{"id": 1, "message": "the sea", "word": "baker"}\n')
    task_rows = make_task_rows(20)
    write_table(tmp_path / "pairs.csv", ["source", "target", "tone"], task_rows)
    lines = [f"{source} => {target}\n" for source, target, _ in task_rows]
    (tmp_path / "arrows").mkdir()
    for split, split_lines in {"train": lines[:16], "validation": lines[16:18], "test": lines[18:]}.items():
        (tmp_path / "arrows" / f"{split}.txt").write_text("".join(split_lines))
    yield tmp_path
    example_modules = {path.stem for path in tmp_path.glob("*.py")}
    for module_name in example_modules:
        sys.modules.pop(module_name, None)
    for method_name, method_class in list(Method.registry.items()):
        if method_class.__module__ in example_modules:
            del Method.registry[method_name]


def run_python_block(code, namespace, tiny_model_path):
    """Write `code` to NAME.py if its first line is `# NAME.py`. Otherwise execute it in `namespace`."""
    filename_match = re.match(r"# (\w+\.py)\n", code)
    if filename_match:
        Path(filename_match[1]).write_text(code)
        return
    for backbone_name, family in TINY_FAMILY_BY_BACKBONE.items():
        if backbone_name in code:
            code = code.replace(backbone_name, str(tiny_model_path(family)))
    exec(re.sub(r"max_steps=\d+", "max_steps=2", code), namespace)


def run_shell_block(code, tiny_model_path):
    demo_command = re.search(r"python run.py .*", (ROOT / "Makefile").read_text())[0]
    for command in re.findall(r"^python run.py (.*)", code.replace("make demo", demo_command), re.MULTILINE):
        arguments = shlex.split(command, comments=True)
        if arguments[0] == "fit":
            backbone_path = tiny_model_path("gpt2" if "xprompt" in command else "bart")
            arguments += [f"--model.backbone.name={backbone_path}", *TINY_FIT_ARGUMENTS]
        main(arguments)


def read_prose(path):
    return CODE_BLOCK_PATTERN.sub("", path.read_text(encoding="utf-8"))


def read_anchors(path):
    headings = re.findall(r"^#+ (.*)", read_prose(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected_patterns"),
    [
        ("README.md", ["runs/xprompt_custom/export", "runs/props_scan/metrics.json", "report/report.html"]),
        ("docs/voices.md", ["cook/xprops.json", "out.jsonl"]),
        ("docs/tasks.md", ["runs/*/test-*/metrics.json"]),
        ("docs/python-api.md", ["checkpoints/*.ckpt", "my_words/xprops.json"]),
        ("docs/architecture.md", ["runs/props_custom/metrics.json", "runs/arrows/metrics.json"]),
    ],
)
def test_page_examples_write_expected_files(tiny_model_path, example_directory, page, expected_patterns):
    namespace = {"__name__": "example"}
    for language, code in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text(encoding="utf-8")):
        if language == "python":
            run_python_block(code, namespace, tiny_model_path)
        elif language == "sh":
            run_shell_block(code, tiny_model_path)
    missing_patterns = [pattern for pattern in expected_patterns if not any(example_directory.glob(pattern))]
    assert missing_patterns == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_and_anchors_resolve(page_path):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in read_anchors(target_path)):
            broken_links.append(link)
    assert broken_links == []
