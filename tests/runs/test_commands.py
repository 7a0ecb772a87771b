import csv
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers as hf

import xprops
from commands.cli.lightning_cli import XPropsCLI
from commands.main import main
from datamodules import keyword_stage
from tests.helpers.tiny_models import WORDS, save_tiny_model, write_table
from tests.runs.conftest import read_jsonl, read_metrics, run_expecting_error
from tests.test_metrics import compute_bleu
from xprops.open_ended.evaluation import DEFAULT_INSTRUCTIONS_PATH, OpenEndedSample
from xprops.open_ended.human_ratings import write_sheet
from xprops.open_ended.judges import LocalJudge, build_judge_prompt
from xprops.xprompt.model import XPrompt


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command and returns its standard output."""

    def run_and_read_stdout(*arguments):
        capsys.readouterr()
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run_and_read_stdout


def test_preview_prints_json_and_loads_no_model(make_fit_arguments, run_command, tmp_path):
    preview = json.loads(
        run_command(
            "preview",
            *make_fit_arguments("xprompt", tmp_path / "run", "--model.backbone.name=./absent", "--data.max_train=10"),
        )
    )
    assert preview["examples"] + sum(preview["dropped"].values()) == 123
    assert preview["groups"] == {"Baker": 17, "Sailor": 17, "Star Gazer": 17}
    assert preview["samples"][0].keys() == {"author", "text"}
    assert not (tmp_path / "run").exists()


def test_fit_reuses_keyword_file_from_keywords_command(make_fit_arguments, run_fit, run_command, tmp_path, monkeypatch):
    options = ["--data.keyword_file=null", "--data.keywords.max_tokens=3"]
    keyword_path = Path(run_command("keywords", *make_fit_arguments("xprompt", tmp_path, *options)).strip())
    assert len(keyword_path.read_bytes().splitlines()) == 123
    monkeypatch.setattr(keyword_stage, "select_keywords", lambda *_, **__: pytest.fail("keywords were selected again"))
    assert read_metrics(run_fit("xprompt", tmp_path, *options))


def test_generate_command_matches_python_api(finished_runs, run_command, tmp_path):
    prompts = ["As <sailor>:", "As <star_gazer+baker>:"]
    (tmp_path / "prompts.txt").write_text(prompts[1] + "\n")
    stdout = run_command(
        "generate", finished_runs["xprompt"], prompts[0], "--file", tmp_path / "prompts.txt", "--seed=3"
    )
    assert stdout.split() == " ".join(xprops.load(finished_runs["xprompt"]).generate(prompts, seed=3)).split()
    expected = xprops.load(finished_runs["props"]).generate("sea ship", {"instruction": "copy", "mood": "a=b"})
    options = ["--instruction", "copy", "--condition", "mood=a=b"]
    assert run_command("generate", finished_runs["props"] / "export", "sea ship", *options).split() == expected.split()
    assert "the words are <baker>" in run_expecting_error("generate", finished_runs["xprompt"], "As <nobody>:")
    assert "contains no export" in run_expecting_error("generate", tmp_path, "anything")


def test_export_loads_from_hub_repository(finished_runs, monkeypatch):
    monkeypatch.setattr(
        "xprops.export.snapshot_download", lambda name, **_: {"lab/styles": finished_runs["xprompt"] / "export"}[name]
    )
    assert list(xprops.load("lab/styles").words.row_ranges) == ["baker", "sailor", "star_gazer"]
    assert "`<sailor>`" in (finished_runs["xprompt"] / "export/README.md").read_text()


def test_words_lists_attributes_renames_and_bakes(finished_runs, run_command, tmp_path):
    assert "Star Gazer" in run_command("words", finished_runs["xprompt"])
    top_word = next(iter(xprops.load(finished_runs["xprompt"]).attribute("warm bread")))
    assert (
        run_command("words", finished_runs["xprompt"], "--attribute", "warm bread").split("<")[1].startswith(top_word)
    )
    run_command(
        "words",
        finished_runs["xprompt"],
        "--rename",
        "baker=cook",
        "--save",
        tmp_path / "saved",
        "--bake",
        tmp_path / "baked",
    )
    assert "cook" in xprops.load(tmp_path / "saved").words.row_ranges
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "baked").tokenize("as <cook>")[-1].strip() == "<cook>"


@pytest.mark.parametrize("method", ["no_prompt", "prompt_tuning", "no_cal"])
def test_transfer_reports_bleu_style_accuracy_means_and_no_edit_baseline(
    tiny_model_path, tmp_path, monkeypatch, method
):
    decoding_configs = []
    original_generate_from_prompts = XPrompt.generate_from_prompts

    def record_decoding_config(*args):
        decoding_configs.append(args[-1])
        return original_generate_from_prompts(*args)

    monkeypatch.setattr(XPrompt, "generate_from_prompts", record_decoding_config)
    rows = [
        (f"storm {first_word} {second_word}", f"sugar {first_word} {second_word}")
        for first_word in WORDS[4:12]
        for second_word in WORDS[14:]
    ]
    main(
        [
            "fit",
            "--config=configs/xprompt_transfer.yaml",
            f"--config=configs/method/{method}.yaml",
            f"--model.backbone.name={tiny_model_path('gpt2')}",
            f"--data.path={write_table(tmp_path / 'pairs.csv', ['rude', 'polite'], rows)}",
            "--data.source=rude",
            "--data.target=polite",
            "--data.keywords=null",
            "--trainer.max_steps=2",
            "--trainer.callbacks=[]",
            f"--trainer.default_root_dir={tmp_path / 'run'}",
        ]
    )
    metrics = read_metrics(tmp_path / "run")
    predictions = read_jsonl(tmp_path / "run")
    references = [row["references"] for row in predictions]
    assert metrics["test/bleu"] == compute_bleu([row["prediction"] for row in predictions], references)["bleu"]
    assert metrics["test/no_edit/bleu"] == compute_bleu([row["source"] for row in predictions], references)["bleu"]
    assert (
        metrics["test/classifier/accuracy"],
        metrics["test/no_edit/style_accuracy"],
        metrics["test/no_edit/h_mean"],
    ) == (100, 0, 0)
    assert metrics["test/g_mean"] == pytest.approx((metrics["test/bleu"] * metrics["test/style_accuracy"]) ** 0.5)
    main(["report", str(tmp_path / "run"), f"--output={tmp_path / 'report'}"])
    csv_text = (tmp_path / "report" / "report.csv").read_text()
    assert all(f"test/{name}_ci_low" in csv_text for name in ("bleu", "style_accuracy", "h_mean", "g_mean"))
    assert all(row["prediction"] for row in predictions)
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny_model_path("gpt2"))
    source_ids = tokenizer([row["source"] for row in predictions])["input_ids"]
    expected = {(int(1.5 * len(input_ids)), 5) for input_ids in source_ids}
    assert {(config.max_tokens, config.beams) for config in decoding_configs} == expected


def test_pretrained_classifier_maps_label_to_target_style():
    from xprops.metrics.style import PretrainedStyleClassifier

    classifier = PretrainedStyleClassifier(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE", "rude", "polite"
    )
    assert classifier(["What a lovely day.", "This is awful."]) == ["polite", "rude"]


@pytest.fixture
def judge_server():
    """An OpenAI-compatible server on loopback, which answers Yes if the prompt contains "bees"."""
    received_requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received_requests.append((self.path, self.headers["Authorization"], body["model"]))
            self.send_response(200 if body["model"] == "judge-model" else 404)
            self.end_headers()
            answer = "Yes." if "bees" in body["messages"][0]["content"] else "no"
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", received_requests
        server.shutdown()


def test_judge_uses_endpoint_and_writes_anonymized_sheet(
    finished_runs, run_fit, judge_server, run_command, tmp_path, monkeypatch
):
    monkeypatch.setenv("XPROPS_JUDGE_KEY", "secret")
    url, received_requests = judge_server
    instructions_path = tmp_path / "instructions.txt"
    instructions_path.write_text("praising bees\npraising tea\ncriticising golf\nwarning about sharks\n")
    run_directories = [
        finished_runs["xprompt"],
        run_fit("xprompt", tmp_path / "k_shot", "--config=configs/method/k_shot.yaml"),
    ]
    command = [
        "judge",
        *run_directories,
        "--instructions",
        instructions_path,
        "--judge_url",
        url,
        "--out",
        tmp_path / "out",
    ]
    assert "The judge at" in run_expecting_error(*command, "--judge=absent")
    run_command(*command, "--judge=judge-model")
    results = json.loads((tmp_path / "out/scores.json").read_text())
    assert (results["labels"], results["classifier_accuracy"]) == ("model-labelled", 100)
    assert [(metrics["content"], metrics["content_if_mismatched"]) for metrics in results["runs"].values()] == [
        (0.25, 0.25)
    ] * 2
    assert received_requests[-1] == ("/v1/chat/completions", "Bearer secret", "judge-model")
    answer_key = json.loads((tmp_path / "out/key.json").read_text())
    assert len(answer_key) == 24
    assert list(answer_key.values()) != sorted(answer_key.values(), key=list(map(str, run_directories)).index)
    assert "k_shot" not in (tmp_path / "out/sheet.csv").read_text()


def test_local_judge_selects_higher_probability_answer(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(save_tiny_model("gpt2", tmp_path))
    tokenizer.chat_template = "{{ messages[0].content }}<|endoftext|>"
    tokenizer.save_pretrained(tmp_path)
    judge = LocalJudge(str(tmp_path), torch.device("cpu"))
    for answer, expected in (("Yes", True), ("No", False)):
        lm_head_weight = torch.zeros(len(tokenizer), 32).index_fill(0, torch.tensor(tokenizer(answer)["input_ids"]), 1)
        judge.backbone.model.transformer.ln_f.bias.data.fill_(1)
        judge.backbone.model.lm_head.weight = torch.nn.Parameter(lm_head_weight, requires_grad=False)
        assert judge([build_judge_prompt("praising bees", "the sea")] * 2) == [expected] * 2
    assert len(set(DEFAULT_INSTRUCTIONS_PATH.read_text().splitlines())) == 100


def test_ratings_command_computes_means_and_cohen_kappa(run_command, tmp_path):
    write_sheet(
        tmp_path, [OpenEndedSample("run", "Sailor", "praising tea", text) for text in ("=1+1", "@you", "b", "c")]
    )
    header, *rows = csv.reader((tmp_path / "sheet.csv").read_text("utf-8-sig").splitlines())
    assert {row[3] for row in rows} == {"'=1+1", "'@you", "b", "c"}
    ratings_by_rater = {"one": ["1", "1", "0", "0"], "two": ["1", "0", "0", "0"], "bad": ["1", "2", "0", "0"]}
    sheet_paths = [
        write_table(
            tmp_path / f"{rater_name}.csv",
            header,
            [[*row[:4], rating, "0,5", ""] for row, rating in zip(rows, ratings, strict=True)],
        )
        for rater_name, ratings in ratings_by_rater.items()
    ]
    result = json.loads(run_command("ratings", tmp_path, *sheet_paths[:2]))
    assert result["runs"] == {"run": {"content": 0.375, "style": 0.5}}
    assert result["kappa"] == {"content": 0.5}  # observed agreement 3/4, expected agreement 1/2
    assert "item2, content: '2' is not a rating" in run_expecting_error("ratings", tmp_path, sheet_paths[2])


@pytest.mark.parametrize(
    ("option", "value"),
    [("method.layers", "[0]"), ("method.init_args.k", "2"), ("backbone.revision", "main"), ("decoding.top_p", "0.5")],
)
def test_null_override_resets_only_its_nested_key(make_fit_arguments, tmp_path, option, value):
    cli = XPropsCLI("fit", make_fit_arguments("props", tmp_path, f"--model.{option}={value}", f"--model.{option}=null"))
    assert cli.resolved_config == XPropsCLI("fit", make_fit_arguments("props", tmp_path)).resolved_config
