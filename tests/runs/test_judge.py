"""Tests the `judge` command against a mock server on loopback."""

import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from commands.main import main
from tests.helpers.tiny_models import make_author_rows
from tests.runs.conftest import run_expecting_error
from xprops.errors import XPropsError
from xprops.open_ended.evaluation import OpenEndedSample
from xprops.open_ended.human_ratings import write_sheet
from xprops.open_ended.judges import EndpointJudge, LocalJudge, parse_verdict
from xprops.xprompt.model import XPrompt


@pytest.fixture
def sleep_durations(monkeypatch):
    durations = []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", durations.append)
    return durations


@pytest.fixture
def server():
    """A mock judge endpoint that responds with each HTTP status in `server.statuses`, and then with 200 and "Yes"."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            status = server.statuses.pop(0) if server.statuses else 200
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "45")
            self.end_headers()
            error = {"error": f"quota exceeded for {self.headers['Authorization']}"}
            answer = {"choices": [{"message": {"content": "Yes"}}]}
            self.wfile.write(json.dumps(answer if status == 200 else error).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.statuses, server.url = [], f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("<think>Yes or No?</think> No", False),
        ("No, wait.\n</think>\n**Yes**", True),
        ("<think>Yes, perhaps", None),
        ("yes.", True),
    ],
)
def test_verdict_ignores_reasoning_block(answer, expected):
    assert parse_verdict(answer) is expected


def test_transient_errors_are_retried_with_backoff(server, sleep_durations):
    server.statuses = [429, 500, 502, 503, 504]
    assert EndpointJudge("model", server.url)(["question"]) == [True]
    assert sleep_durations == [45, 2, 4, 8, 16]


def test_error_shows_response_body_without_api_key(server, sleep_durations, monkeypatch):
    monkeypatch.setenv("XPROPS_JUDGE_KEY", "secret")
    server.statuses = [500] * 20
    with pytest.raises(XPropsError, match=r"HTTP 500.*quota exceeded") as exception_info:
        EndpointJudge("model", server.url)(["question"])
    assert "secret" not in str(exception_info.value)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_unsupported_local_judge_error_names_no_command_line_flag(tiny_model_path, family):
    with pytest.raises(XPropsError, match=r"no chat template|encoder-decoder") as exception_info:
        LocalJudge(tiny_model_path(family), torch.device("cpu"))
    assert " --" not in str(exception_info.value)


def test_sheet_escapes_formula_after_semicolon(tmp_path):
    write_sheet(tmp_path, [OpenEndedSample("run", "author", "instruction", "a;=1+1")])
    (row,) = csv.DictReader((tmp_path / "sheet.csv").read_text("utf-8-sig").splitlines())
    assert row["text"] == "a;'=1+1"


@pytest.mark.parametrize("content", [None, "{", "[]"])
def test_ratings_rejects_missing_or_corrupt_answer_key(tmp_path, content):
    if content is not None:
        (tmp_path / "key.json").write_text(content)
    assert "Cannot read the answer key" in run_expecting_error("ratings", tmp_path, tmp_path / "sheet.csv")


@pytest.mark.slow
def test_one_author_sweep_is_judged_and_rerun_reuses_samples(run_fit, server, tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr("commands.judge.PLAIN_TEXT_COUNT", 30)
    options = [
        f"--data.authors=[{make_author_rows()[0][0]}]",
        "--trainer.max_steps=2",
        "--trainer.val_check_interval=2",
    ]
    run_directories = [
        run_fit("xprompt", tmp_path / "sweep/baseline", *options, "--config=configs/method/no_prompt.yaml"),
        run_fit("xprompt", tmp_path / "sweep/words", *options, family="gpt2"),
    ]
    instructions_path = tmp_path / "instructions.txt"
    instructions_path.write_text("praising bees\ncriticising golf\n")
    command = ["judge", f"{tmp_path}/sweep", f"--instructions={instructions_path}", f"--out={tmp_path}/out"]
    message = run_expecting_error(*command, f"--judge={tiny_model_path('gpt2')}")
    assert "has no chat template" in message
    assert "--judge_url" in message
    assert not (tmp_path / "out").exists()

    command.append(f"--judge_url={server.url}")
    server.statuses = [200, 400]
    assert "HTTP 400" in run_expecting_error(*command)
    monkeypatch.setattr(XPrompt, "generate_from_prompts", lambda *_: pytest.fail("samples were generated again"))
    main(command)
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    assert list(scores["runs"]) == list(map(str, run_directories))
    assert scores["classifier_accuracy"] > 80
    # A random backbone does not generate text in the author's style.
    baseline_scores = scores["runs"][str(run_directories[0])]
    assert (baseline_scores["content"], baseline_scores["style"]) == (1, 0)
    assert "is not empty" in run_expecting_error(*command)


@pytest.mark.slow
def test_judge_applies_guidance_scale_and_scores_quality(finished_runs, server, tiny_model_path, tmp_path):
    instructions_path = tmp_path / "instructions.txt"
    instructions_path.write_text("praising bees\ncriticising golf\n")
    command = [
        "judge",
        str(finished_runs["xprompt"]),
        f"--instructions={instructions_path}",
        f"--judge_url={server.url}",
    ]
    assert "must be at least 1" in run_expecting_error(*command, "--guidance_scale=0", f"--out={tmp_path}/invalid")
    main([*command, "--guidance_scale=1", f"--out={tmp_path}/plain"])
    main([*command, "--guidance_scale=20", f"--fluency_model={tiny_model_path('gpt2')}", f"--out={tmp_path}/guided"])
    assert (tmp_path / "plain/samples.jsonl").read_text() != (tmp_path / "guided/samples.jsonl").read_text()

    unguided_scores, guided_scores = (
        json.loads((tmp_path / name / "scores.json").read_text()) for name in ("plain", "guided")
    )
    assert unguided_scores["runs"][command[1]]["perplexity"] is None
    assert guided_scores["runs"][command[1]]["perplexity"] > 1
    assert guided_scores["runs"][command[1]]["copied"] == 0
    assert guided_scores["held_out_texts"].keys() == {"perplexity", "repetition", "overlap", "copied"}
