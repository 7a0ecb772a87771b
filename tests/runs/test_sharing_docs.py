"""Runs the commands of the documentation pages that require a server: email-voice.md and sharing.md."""

import json
import re
import shlex
from contextlib import ExitStack
from email.message import EmailMessage

import pytest

from commands.main import main
from tests.helpers.hub_server import WRITE_TOKEN, run_hub_server
from tests.helpers.server_process import start_server
from tests.helpers.tiny_models import make_author_rows
from tests.runs.conftest import read_metrics
from tests.runs.test_docs import CODE_BLOCK_PATTERN, ROOT
from tests.server.conftest import chat_backbone_path  # noqa: F401 - a fixture

TINY_FIT_ARGUMENTS = ["--trainer.max_steps=2", "--model.decoding.max_tokens=6", "--model.chat=true"]


def read_steps(page):
    """Yield the source of each Python block, and the argument list of each `python run.py` command."""
    for language, code in CODE_BLOCK_PATTERN.findall((ROOT / page).read_text(encoding="utf-8")):
        if language == "python":
            yield code
        for command in re.findall(r"^python run.py (.*)", code.replace("\\\n", ""), re.MULTILINE):
            yield shlex.split(command, comments=True)


def write_emails(directory):
    """Write replies from two senders, each with two paragraphs and a quoted message."""
    directory.mkdir(parents=True)
    texts = [text for _, text in make_author_rows(12)]
    for index in range(12):
        first_paragraph, second_paragraph, question = texts[index::12]
        message = EmailMessage()
        message["From"] = f"Agent {index % 2} <agent{index % 2}@example.org>"
        message["Subject"] = "Re: order"
        message.set_content(f"{first_paragraph}\n\n{second_paragraph}\n\n> {question}\n")
        (directory / f"{index:04}.eml").write_bytes(bytes(message))


@pytest.mark.slow
def test_email_page_trains_and_serves_one_author(chat_backbone_path, tmp_path, monkeypatch, capsys):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    write_emails(tmp_path / "emails/support")
    outputs = {}
    with ExitStack() as stack:
        for step in read_steps("docs/email-voice.md"):
            match step:
                case ["serve", *arguments]:
                    server = stack.enter_context(start_server(arguments, tmp_path))
                case ["fit", *_]:
                    arguments = [re.sub(r"HuggingFaceTB/\S+", chat_backbone_path, argument) for argument in step]
                    main([*arguments, *TINY_FIT_ARGUMENTS])
                case str():
                    exec(step.replace("http://127.0.0.1:8000/v1", server.base_url), {})
                case _:
                    main(step)
            outputs["client" if isinstance(step, str) else step[0]] = capsys.readouterr().out

    preview = json.loads(outputs["preview"])
    assert preview["groups"] == {"support": 12}
    assert all("\n\n" in sample["text"] and sample["replies_to"] for sample in preview["samples"])
    assert {"test/id/ppl", "test/id/no_prompt/ppl"} <= read_metrics("runs/support").keys()
    assert outputs["generate"].strip()
    assert outputs["client"].strip()


@pytest.mark.slow
def test_sharing_page_uploads_bakes_and_embeds(finished_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/xprompt_custom").symlink_to(finished_runs["xprompt"])
    namespace = {}
    with run_hub_server(monkeypatch, tmp_path) as server:
        monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
        for step in read_steps("docs/sharing.md"):
            if isinstance(step, str):
                exec(step, namespace)
            else:
                main(step)
    assert server.private_names == {"OWNER/REPOSITORY"}
    assert (tmp_path / "baked/config.json").is_file()
    assert namespace["embeddings"].ndim == 2
