"""Starts and stops the HTTP server and LitServe's worker process."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from argparse import Namespace
from multiprocessing.connection import Connection, wait
from queue import Queue, SimpleQueue
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from litserve import LitAPI, LitServer
from litserve.loops import LitLoop
from litserve.transport.base import MessageTransport
from litserve.utils import LitAPIStatus, LoopResponseType, wrap_litserve_start
from starlette.exceptions import HTTPException

from commands.cli.process_setup import configure_process, log_to_stderr
from commands.server.access import authorize_request
from commands.server.endpoints import ChatCompletionsSpec, build_error_response
from commands.server.schema import RequestError, ServerLimits
from xprops.errors import XPropsError, format_list
lazy from commands.server.models import load_served_models
lazy from commands.server.scheduler import BatchScheduler

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 5  # for unfinished replies, after a stop signal


class GenerationAPI(LitAPI):
    """Loads the models in the worker process, and authorizes requests in the HTTP process.

    Args:
        options: The command's parsed arguments.
        limits: The server's limits.
        api_key: The key that clients must send, if any.
        status_connection: Receives the model names after loading, or an `XPropsError`.
    """

    def __init__(
        self, options: Namespace, limits: ServerLimits, api_key: str | None, status_connection: Connection
    ) -> None:
        super().__init__(spec=ChatCompletionsSpec(limits), loop=SchedulerLoop())
        self.options = options
        self.limits = limits
        self.api_key = api_key
        self.status_connection = status_connection

    def setup(self, device: str) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends Ctrl-C to every process; the parent handles it
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        configure_process()
        try:
            with log_to_stderr():
                self.models = load_served_models(self.options.sources, self.options)
        except (XPropsError, OSError) as error:
            self.status_connection.send(error)
            raise SystemExit(1) from error  # LitServe would log an `Exception` with its traceback
        self.status_connection.send(list(self.models))

    async def authorize(self, http_request: Request) -> None:
        """LitServe calls this before every endpoint."""
        authorize_request(http_request.headers, self.api_key)


class SchedulerLoop(LitLoop):
    """Connects a `BatchScheduler` to LitServe's queues. LitServe's own loops fail a whole batch for one request."""

    def run(
        self,
        lit_api: GenerationAPI,
        device: str,
        worker_id: int,
        request_queue: Queue[Any],
        transport: MessageTransport,
        *_: Any,
    ) -> None:
        def send_event(request_id: str, event: object) -> None:
            self.put_response(transport, 0, request_id, event, LitAPIStatus.OK, LoopResponseType.STREAMING)

        def forward_requests() -> None:
            try:
                while True:
                    message_queue.put(request_queue.get())
            finally:  # the queue's process has exited
                os._exit(1)

        # The scheduler polls at every token, which on `request_queue` would be a round trip to another process.
        message_queue: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=forward_requests, daemon=True).start()
        # `finish_reason` tells the client about a truncated reply, so the warning is not needed.
        logging.getLogger("xprops.backbone.decoding").setLevel(logging.ERROR)
        scheduler = BatchScheduler(lit_api.models, lit_api.limits, message_queue, send_event)
        with log_to_stderr():
            while True:
                scheduler.run_next_batch()


class HttpServer(uvicorn.Server):
    """Ends unfinished replies with an error at shutdown, where uvicorn would drop their connections."""

    def __init__(self, app: FastAPI, spec: ChatCompletionsSpec) -> None:
        super().__init__(
            uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2 * SHUTDOWN_TIMEOUT_SECONDS)
        )
        self.spec = spec

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(SHUTDOWN_TIMEOUT_SECONDS, self.spec.abort_requests)
        await super().shutdown(sockets)


def _exit_with_parent() -> None:
    """Free the model's memory if the HTTP process is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def run_server(listener: socket.socket, options: Namespace, limits: ServerLimits, api_key: str | None) -> None:
    """Serve on the bound socket `listener` until a stop signal.

    `LitServer.run` is not used: it leaves its processes running after SIGTERM, waits forever for a worker that is
    killed while it loads, accepts only three hosts, and by default writes client.py.
    """
    status_receiver, status_sender = multiprocessing.Pipe(duplex=False)
    api = GenerationAPI(options, limits, api_key, status_sender)
    # "cpu" makes LitServe start one worker, which selects its own device.
    server = LitServer(api, accelerator="cpu", devices=1, disable_openapi_url=True)
    for error_class in (RequestError, HTTPException):
        server.app.add_exception_handler(error_class, build_error_response)
    http_server = HttpServer(server.app, api.spec)

    def stop_after_worker() -> None:
        wait([worker.sentinel])
        http_server.should_exit = True

    with wrap_litserve_start(server):
        (worker,) = server.inference_workers
        if status_receiver in wait([status_receiver, worker.sentinel]):
            load_result = status_receiver.recv()
            if isinstance(load_result, Exception):
                raise load_result
            api.spec.model_names = load_result
            threading.Thread(target=stop_after_worker, daemon=True).start()
            host, port, *_ = listener.getsockname()
            url_host = f"[{host}]" if ":" in host else host
            log.info("Serving %s at http://%s:%d/v1", format_list(load_result), url_host, port)
            http_server.run([listener])  # after a stop signal, it calls the previous handler, which raises
    raise XPropsError(
        f"The worker process ended with exit code {worker.exitcode}."
        " If it ran out of memory, lower --max_batch_size, or pass a smaller --dtype."
    )
