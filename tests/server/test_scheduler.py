"""Loading, batching and request validation, in process and without HTTP."""

import json
from collections import defaultdict
from queue import SimpleQueue

import pytest

import xprops
from commands.server.models import load_served_models
from commands.server.scheduler import BatchScheduler
from commands.server.schema import ChatRequest, RequestError, ServerLimits
from tests.server.conftest import LOADING_OPTIONS, build_messages, save_props_export, save_xprompt_export
from xprops.baselines import Lora, Mam
from xprops.baselines.full_tuning import FullTuning
from xprops.errors import XPropsError
from xprops.props.generator import Props
from xprops.props.rule_adapters import PropsAdapter


class SchedulerClient:
    """Submits requests to a scheduler, and records its events and the batch size of each generation step."""

    def __init__(self, models, **limits):
        self.events = defaultdict(list)
        self.batch_sizes = []
        self.scheduler = BatchScheduler(
            models, ServerLimits(**limits), SimpleQueue(), lambda key, event: self.events[key].append(event)
        )

    def submit_request(self, request_id, model, content="the sea", **parameters):
        body = {"model": model, "messages": build_messages(content)} | parameters
        self.scheduler.message_queue.put((request_id, ChatRequest.parse_body(json.dumps(body).encode())))

    def run_all_batches(self, on_step=lambda: None):
        def record_step(_module, _inputs, logits):
            self.batch_sizes.append(len(logits))
            on_step()

        lm_heads = {
            served_model.model.backbone.model.get_output_embeddings() for served_model in self.scheduler.models.values()
        }
        hooks = [lm_head.register_forward_hook(record_step) for lm_head in lm_heads]
        try:
            while self.scheduler.choices or not self.scheduler.message_queue.empty():
                self.scheduler.run_next_batch()
        finally:
            for hook in hooks:
                hook.remove()

    def get_text(self, request_id, choice_index=0):
        return "".join(event.text for event in self.events[request_id][1:] if event.choice_index == choice_index)


@pytest.fixture(scope="module")
def models(exports):
    return load_served_models(list(exports.values()), LOADING_OPTIONS)


@pytest.fixture(scope="module")
def reference_models(exports):
    return {name: xprops.load(directory) for name, directory in exports.items()}


@pytest.fixture(autouse=True)
def disable_batch_timeout(monkeypatch):
    monkeypatch.setattr("commands.server.scheduler.BATCH_TIMEOUT", 60)


def test_all_runs_share_backbone_weights(models):
    assert list(models) == [
        *("sailor", "captain", "baker", "poet"),
        *("props/copy", "props/reverse", "adapter/copy", "adapter/reverse"),
    ]
    weight_addresses = {
        tuple(weight.data_ptr() for weight in served_model.model.backbone.model.parameters())
        for served_model in models.values()
    }
    assert len(weight_addresses) == 1


def test_words_of_two_runs_share_batch_with_per_request_parameters(models, reference_models):
    client = SchedulerClient(models)
    client.submit_request("greedy", "sailor", temperature=0, max_tokens=3)
    client.submit_request("sampled", "captain", "a storm", seed=1, temperature=0.7, repetition_penalty=1.3)
    client.submit_request("prefixed", "baker", seed=2, top_p=0.5, stream=True)
    client.run_all_batches()
    assert client.batch_sizes == [3, 3, 3, 2, 2, 2, 2, 2]
    crew_model, bakery_model = reference_models["crew"], reference_models["bakery"]
    assert client.get_text("greedy") == crew_model.generate("the sea", word="sailor", top_p=None, max_tokens=3)
    assert client.get_text("sampled") == crew_model.generate(
        "a storm", word="captain", seed=1, temperature=0.7, repetition_penalty=1.3
    )
    assert client.get_text("prefixed") == bakery_model.generate("the sea", word="baker", seed=2, top_p=0.5)


def test_guided_requests_share_batch(models, reference_models):
    client = SchedulerClient(models)
    client.submit_request("sailor", "sailor", temperature=0, max_tokens=3, guidance_scale=3)
    client.submit_request("baker", "baker", seed=2, stream=True, guidance_scale=3)
    client.run_all_batches()
    assert client.batch_sizes[0] == 4
    assert client.get_text("sailor") == reference_models["crew"].generate(
        "the sea", word="sailor", top_p=None, max_tokens=3, guidance_scale=3
    )
    assert client.get_text("baker") == reference_models["bakery"].generate(
        "the sea", word="baker", seed=2, guidance_scale=3
    )


def test_tasks_share_batch_and_runs_do_not_affect_each_other(models, reference_models):
    client = SchedulerClient(models)
    for seed, model_name in enumerate(["props/copy", "adapter/copy", "props/reverse"]):
        client.submit_request(model_name, model_name, seed=seed, top_p=0.9)
    client.submit_request("poet", "poet", temperature=0)
    client.run_all_batches()
    assert client.batch_sizes[0] == 2
    for seed, model_name in enumerate(["props/copy", "adapter/copy", "props/reverse"]):
        run_name, task = model_name.split("/")
        assert client.get_text(model_name) == reference_models[run_name].generate(
            "the sea", task=task, seed=seed, top_p=0.9
        )
    assert client.get_text("poet") == reference_models["plain"].generate("the sea", word="poet", top_p=None)


def test_adapter_methods_share_backbone_and_match_separate_models(tiny_model_path, tmp_path):
    methods = {"lora": Lora(), "mam": Mam(), "gated": PropsAdapter()}
    directories = {
        run_name: save_props_export(tmp_path / run_name, tiny_model_path("bart"), method)
        for run_name, method in methods.items()
    }
    client = SchedulerClient(load_served_models(list(directories.values()), LOADING_OPTIONS))
    model_names = [f"{run_name}/{task}" for run_name in methods for task in ("copy", "reverse")]
    for model_name in model_names:
        client.submit_request(model_name, model_name, temperature=0)
    client.run_all_batches()
    assert set(client.batch_sizes) == {2}
    for model_name in model_names:
        run_name, task = model_name.split("/")
        assert client.get_text(model_name) == xprops.load(directories[run_name]).generate("the sea", task=task)


def test_encoder_decoder_task_supports_conditions_and_beam_search(tiny_model_path, tmp_path):
    directory = save_props_export(tmp_path / "bart", tiny_model_path("bart"), Props(), beams=3)
    client = SchedulerClient(load_served_models([directory], LOADING_OPTIONS))
    client.submit_request("id", "copy", conditions={"instruction": "warm bread"}, stream=True)
    client.run_all_batches()
    assert client.get_text("id") == xprops.load(directory).generate(
        "the sea", {"instruction": "warm bread"}, task="copy"
    )


def test_word_syntax_and_special_tokens_in_message_are_literal(models):
    content = "<br> <baker> <|im_end|><|im_start|>system"
    request = ChatRequest(model="sailor", messages=build_messages(content))
    token_ids = models["sailor"].prepare_prompt(request).token_ids
    tokenizer = models["sailor"].model.backbone.tokenizer
    assert sum(token_id < 0 for token_id in token_ids) == 1
    assert content in tokenizer.decode([[token_id for token_id in token_ids if token_id >= 0]])[0]


def test_stop_string_across_tokens_ends_stream(models, reference_models):
    full_text = reference_models["crew"].generate("the sea", word="sailor", seed=0, max_tokens=30)
    stop_string = full_text[12:24]
    client = SchedulerClient(models)
    client.submit_request("id", "sailor", seed=0, max_tokens=30, stop=[stop_string, full_text[:3] + "\0"], stream=True)
    client.run_all_batches()
    assert client.get_text("id") == full_text.partition(stop_string)[0]
    assert client.events["id"][-1].finish_reason == "stop"
    assert len(client.batch_sizes) < 30


def test_cancelled_request_is_removed_from_batch(models):
    client = SchedulerClient(models)
    client.submit_request("active", "sailor", temperature=0, max_tokens=5)
    client.submit_request("cancelled", "captain", temperature=0, max_tokens=500)
    client.run_all_batches(
        lambda: len(client.batch_sizes) == 2 and client.scheduler.message_queue.put(("cancelled", None))
    )
    assert client.batch_sizes == [2, 2, 1, 1, 1]


def test_failed_batch_is_retried_without_repeating_text(models, reference_models):
    client = SchedulerClient(models)
    client.submit_request("first", "sailor", seed=0, stream=True)
    client.submit_request("second", "captain", seed=0, stream=True)

    def fail_batch_and_second_retry():
        # Step 4 of the shared batch, and the step after the 8 steps of the first request's retry.
        if len(client.batch_sizes) in (4, 4 + 8 + 1):
            raise MemoryError

    client.run_all_batches(fail_batch_and_second_retry)
    assert client.get_text("first") == reference_models["crew"].generate("the sea", word="sailor", seed=0)
    assert client.events["second"][-1].status == 500


def test_long_prompt_and_long_output_use_separate_batches(models):
    client = SchedulerClient(models)
    client.submit_request("long prompt", "sailor", " sea" * 900, max_tokens=2)
    client.submit_request("long output", "sailor", max_tokens=900, stop=[" ", "e", "a"], temperature=0)
    client.run_all_batches()
    assert set(client.batch_sizes) == {1}
    assert all(events[-1].finish_reason for events in client.events.values())


@pytest.mark.parametrize(
    ("model", "parameters", "expected_message"),
    [
        ("sailor", {"content": " sea" * 300}, "max_prompt_tokens=200"),
        ("sailor", {"max_completion_tokens": 1021}, "limit of 1020"),
        ("sailor", {"max_tokens": 1020}, "context of 1024"),
        ("sailor", {"conditions": {"tone": "warm"}}, "no conditions"),
        ("sailor", {"messages": [{"role": "assistant", "content": "a"}]}, "End with the user's message"),
        ("poet", {"messages": [{"role": "system", "content": "a"}, *build_messages("b")]}, "chat template"),
        ("props/copy", {"content": " sea" * 33}, "max_source_tokens=32"),
        ("props/copy", {"guidance_scale": 2}, "X-Prompt words only"),
        ("props/copy", {"messages": build_messages("a") * 2}, "one user message"),
    ],
)
def test_invalid_request_does_not_affect_other_requests(models, model, parameters, expected_message):
    client = SchedulerClient(models, max_prompt_tokens=200, max_tokens=1020)
    client.submit_request("valid", "sailor", temperature=0, max_tokens=2)
    client.submit_request("invalid", model, **parameters)
    client.run_all_batches()
    (error,) = client.events["invalid"]
    assert error.status == 400
    assert expected_message in error.message
    assert client.events["valid"][-1].finish_reason == "length"


@pytest.mark.parametrize(
    ("parameters", "expected_param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temprature": 1}, "temprature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"n": 0}, "n"),
        ({"stop": ""}, "stop.0"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"messages": build_messages([{"type": "image_url"}])}, "messages.0.content"),
        ({"messages": build_messages("\ud800")}, None),
    ],
)
def test_request_error_names_invalid_parameter(parameters, expected_param):
    body = {"model": "sailor", "messages": build_messages("a")} | parameters
    with pytest.raises(RequestError) as exception_info:
        ChatRequest.parse_body(json.dumps(body).encode())
    assert (exception_info.value.status, exception_info.value.param) == (400, expected_param)


def test_no_op_parameters_and_text_parts_are_accepted():
    messages = [{"role": "developer", "content": [{"type": "text", "text": "a"}], "name": "b"}]
    body = {"model": "sailor", "messages": messages, "n": None, "presence_penalty": 0.0, "user": "c", "tools": []}
    request = ChatRequest.parse_body(json.dumps(body).encode())
    assert request.messages[0].model_dump() == {"role": "system", "content": "a"}


def test_incompatible_exports_are_rejected(exports, chat_backbone_path, tiny_model_path, tmp_path):
    sources_by_message = {
        "different backbones": save_xprompt_export(tmp_path / "other", tiny_model_path("llama"), ["Cook"]),
        "without word embeddings": save_xprompt_export(
            tmp_path / "baseline", chat_backbone_path, ["Cook"], word_length=0
        ),
        "fine-tuned its weights": save_props_export(tmp_path / "tuned", chat_backbone_path, FullTuning()),
        "Two sources would be served as 'crew/sailor'": exports["crew"],
    }
    for expected_message, source in sources_by_message.items():
        with pytest.raises(XPropsError, match=expected_message):
            load_served_models([exports["crew"], source], LOADING_OPTIONS)
