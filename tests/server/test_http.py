"""Tests `serve` as a subprocess on loopback, with the OpenAI client."""

import os
import signal
import socket
import time
from contextlib import suppress

import openai
import psutil
import pytest
import requests

import xprops
from commands.main import main
from commands.serve import run_serve
from commands.server.access import authorize_request, require_api_key
from commands.server.schema import MAX_REQUEST_BYTES, RequestError
from tests.helpers.server_process import start_server
from tests.server.conftest import build_messages
from xprops.errors import XPropsError

API_KEY = "test-key"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "the <br> sea"}]

pytestmark = pytest.mark.xdist_group("server")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def server(exports, tmp_path_factory):
    arguments = [exports["crew"], exports["bakery"], exports["props"], "--max_queue_size=4", "--max_prompt_tokens=200"]
    with start_server(arguments, tmp_path_factory.mktemp("cwd"), {"XPROPS_API_KEY": API_KEY}) as running_server:
        yield running_server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.base_url, api_key=API_KEY, max_retries=0, timeout=60) as client:
        yield client


@pytest.mark.slow
def test_lists_models_on_loopback_and_writes_no_file(server, client):
    assert [model.id for model in client.models.list()] == ["sailor", "captain", "baker", "copy", "reverse"]
    assert client.models.retrieve("baker").id == "baker"
    assert server.base_url.startswith("http://127.0.0.1:")
    assert os.listdir(psutil.Process(server.process.pid).cwd()) == []  # noqa: PTH208


@pytest.mark.slow
def test_streamed_greedy_text_equals_generate(client, exports):
    stream = client.chat.completions.create(
        model="baker",
        messages=MESSAGES,
        temperature=0,
        max_tokens=20,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, usage_chunk = stream
    text_deltas = [chunk.choices[0].delta.content or "" for chunk in chunks]
    expected = xprops.load(exports["bakery"]).generate(MESSAGES, word="baker", top_p=None, max_tokens=20)
    assert "".join(text_deltas) == expected
    assert len(text_deltas) > 3
    assert chunks[-1].choices[0].finish_reason == "length"
    assert usage_chunk.usage.completion_tokens == 20


@pytest.mark.slow
def test_seeded_choices_equal_generate(client, exports):
    completion = client.chat.completions.create(model="sailor", messages=MESSAGES, n=3, seed=5)
    expected = xprops.load(exports["crew"]).generate([MESSAGES] * 3, word="sailor", seed=5)
    assert [choice.message.content for choice in completion.choices] == expected
    assert completion.usage.total_tokens == completion.usage.prompt_tokens + 3 * 8


@pytest.mark.slow
def test_task_output_equals_generate(client, exports):
    completion = client.chat.completions.create(model="reverse", messages=build_messages("the sea"))
    assert completion.choices[0].message.content == xprops.load(exports["props"]).generate("the sea", task="reverse")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "expected_status", "expected_code"),
    [
        ({"model": "nobody"}, 404, "model_not_found"),
        ({"messages": build_messages(" sea" * 300), "stream": True}, 400, "context_length_exceeded"),
        ({"messages": build_messages("a" * MAX_REQUEST_BYTES)}, 413, None),
        ({"max_tokens": 5000}, 400, "invalid_value"),
        ({"n": 5}, 400, "invalid_value"),
        ({"presence_penalty": 1}, 400, "unsupported_parameter"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401, "invalid_api_key"),
        ({"extra_headers": {"Content-Type": "text/plain"}}, 415, None),
    ],
)
def test_invalid_request_returns_openai_error(client, parameters, expected_status, expected_code):
    with pytest.raises(openai.APIStatusError) as exception_info:
        client.chat.completions.create(**{"model": "sailor", "messages": MESSAGES} | parameters)
    error = exception_info.value
    assert (error.status_code, error.code, error.type) == (expected_status, expected_code, "invalid_request_error")


@pytest.mark.slow
def test_missing_api_key_and_unknown_path_return_openai_errors(server):
    assert requests.get(f"{server.base_url}/models", timeout=60).json()["error"]["code"] == "invalid_api_key"
    assert "Not Found" in requests.post(f"{server.base_url}/embeddings", timeout=60).json()["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_frees_full_queue(server, client, stream):
    def is_queue_full():
        try:
            client.with_options(timeout=0.5).chat.completions.create(model="sailor", messages=MESSAGES, n=1)
        except openai.RateLimitError:
            return True
        except openai.APITimeoutError:
            return False

    # While the worker is suspended, no request can finish, so only a disconnect frees a slot.
    worker = max(psutil.Process(server.process.pid).children(), key=lambda child: child.memory_info().rss)
    body = {"model": "sailor", "messages": MESSAGES, "n": 4, "stream": stream, "max_tokens": 800, "temperature": 0}
    headers = {"Authorization": f"Bearer {API_KEY}"}
    request = requests.Request("POST", f"{server.base_url}/chat/completions", headers, json=body).prepare()
    header_lines = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    try:
        with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=60) as connection:
            if not stream:
                worker.suspend()
            connection.sendall(f"POST {request.path_url} HTTP/1.1\r\nHost: localhost\r\n{header_lines}\r\n".encode())
            connection.sendall(request.body)
            if stream:
                assert connection.recv(12) == b"HTTP/1.1 200"
                worker.suspend()
            wait_until(is_queue_full)
        wait_until(lambda: not is_queue_full())
    finally:
        worker.resume()
    assert client.chat.completions.create(model="sailor", messages=MESSAGES).choices
    assert not any("3200 tokens" in line or "Traceback" in line for line in server.log_lines)


@pytest.mark.slow
@pytest.mark.parametrize("signal_target", ["server", "group", "worker"])
def test_signal_terminates_all_processes(exports, tmp_path, signal_target):
    with start_server([exports["crew"]], tmp_path) as server:
        assert requests.get(f"{server.base_url}/models", timeout=60).ok
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        client = openai.OpenAI(base_url=server.base_url, api_key="unused", max_retries=0, timeout=60)
        stream = client.chat.completions.create(
            model="sailor", messages=MESSAGES, temperature=0, max_tokens=900, stream=True
        )
        if signal_target == "server":
            server.process.send_signal(signal.SIGTERM)
        elif signal_target == "group":
            os.killpg(server.process.pid, signal.SIGINT)
        else:
            max(descendants, key=lambda child: child.memory_info().rss).kill()
        with suppress(openai.APIError), client:  # the stream may complete before the shutdown
            list(stream)
        assert server.process.wait(60) == {"server": 143, "group": 130, "worker": 1}[signal_target]
        wait_until(lambda: all(map(has_exited, descendants)))
    assert not any("Traceback" in line for line in server.log_lines)


@pytest.mark.slow
def test_loading_error_is_single_line(tmp_path):
    with (
        pytest.raises(RuntimeError, match=r"status 1:\nError: \. contains no export.*\n$"),
        start_server(["."], tmp_path),
    ):
        pass


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.invalid", "0"])
def test_non_loopback_host_requires_api_key(monkeypatch, host):
    monkeypatch.setenv("XPROPS_API_KEY", " ")
    monkeypatch.setattr(
        "commands.serve._create_listener", lambda *_: pytest.fail("serve created a listener without an API key.")
    )
    with pytest.raises(SystemExit, match="requires an API key"):
        main(["serve", "run", f"--host={host}"])
    require_api_key(host, API_KEY)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "localhost"])
def test_server_without_api_key_accepts_only_loopback_host_header(host):
    require_api_key(host, None)
    authorize_request({"host": f"[{host}]:8000" if ":" in host else host}, None)
    with pytest.raises(RequestError, match="not a loopback host"):
        authorize_request({"host": f"{host}.example.invalid:8000"}, None)


def test_port_in_use_is_reported():

    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(XPropsError, match="Cannot listen"):
        run_serve(["run", f"--port={listener.getsockname()[1]}"])
