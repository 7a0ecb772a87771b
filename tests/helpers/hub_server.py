"""A loopback HTTP server with the Hugging Face hub API endpoints that downloads and uploads use."""

import base64
import hashlib
import io
import json
import re
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants, hf_api

COMMIT_HASH = "0123456789abcdef0123456789abcdef01234567"
API_ROUTE = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
UPLOAD_ROUTE = re.compile(r"/api/(?:repos/create|validate-yaml|models/([^/]+/[^/]+)/(preupload|commit)/main)")
WRITE_TOKEN = "loopback-write-token"
FILE_ROUTE = re.compile(r"/(datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class HubServer(ThreadingHTTPServer):
    """Serves repositories and static files.

    Attributes:
        repositories: Maps ("models" or "datasets", repository name) to {file path: content}.
        static_files: File contents by URL path.
        failures: Maps a URL path regex to the HTTP status codes to return for the next matching requests.
        private_names: The repositories that only WRITE_TOKEN can read.
        download_counts: The number of successful GET requests for each file path.
        request_count: The total number of requests.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.static_files = {}
        self.failures = {}
        self.gated_names = set()
        self.private_names = set()
        self.download_counts = Counter()
        self.request_count = 0

    def add_model(self, name, directory):
        self.repositories["models", name] = {path.name: path.read_bytes() for path in directory.iterdir()}

    def add_dataset(self, name, rows_by_config):
        """Publish {config: {split: rows}} as Parquet files, with the dataset card that maps configs to them."""
        files = {}
        configs = []
        for config, rows_by_split in rows_by_config.items():
            directory = "data" if config == "default" else config
            for split, rows in rows_by_split.items():
                buffer = io.BytesIO()
                pq.write_table(pa.Table.from_pylist(rows), buffer)
                files[f"{directory}/{split}-00000-of-00001.parquet"] = buffer.getvalue()
            data_files = [{"split": split, "path": f"{directory}/{split}-*"} for split in rows_by_split]
            configs.append({"config_name": config, "data_files": data_files})
        files["README.md"] = f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()
        self.repositories["datasets", name] = files


class HubRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        path = unquote(urlsplit(self.path).path)
        self.request_body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        for pattern, statuses in self.server.failures.items():
            if statuses and re.search(pattern, path):
                return self.send_content(statuses.pop(0))
        if path in self.server.static_files:
            return self.send_file(path, self.server.static_files[path])
        if match := UPLOAD_ROUTE.fullmatch(path):
            return self.handle_upload(match[1], match[2] or path.rpartition("/")[2])
        if match := API_ROUTE.fullmatch(path):
            return self.send_metadata(*match.groups())
        if match := FILE_ROUTE.fullmatch(path):
            return self.send_repository_file("datasets" if match[1] else "models", match[2], match[3])
        return self.send_content(404)

    do_HEAD = do_POST = do_GET

    @property
    def is_authorized(self):
        return self.headers.get("Authorization") == f"Bearer {WRITE_TOKEN}"

    def get_readable_files(self, repository_type, repository_name):
        if repository_name in self.server.private_names and not self.is_authorized:
            return None
        return self.server.repositories.get((repository_type, repository_name))

    def handle_upload(self, repository_name, endpoint):
        if not self.is_authorized:
            return self.send_content(401)
        if endpoint == "create":
            return self.create_repository(json.loads(self.request_body))
        if endpoint == "preupload":  # request regular uploads, since this server does not implement Xet
            paths = [file["path"] for file in json.loads(self.request_body)["files"]]
            response_body = {
                "files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]
            }
        elif endpoint == "commit":
            _, *operations = [json.loads(line)["value"] for line in self.request_body.splitlines()]
            files = self.server.repositories["models", repository_name]
            for operation in operations:
                files[operation["path"]] = base64.b64decode(operation["content"])
            response_body = {
                "commitUrl": f"{self.server.url}/{repository_name}/commit/{COMMIT_HASH}",
                "commitOid": COMMIT_HASH,
            }
        else:
            yaml.safe_load(json.loads(self.request_body)["content"].split("---\n")[1])
            response_body = {}
        return self.send_content(200, json.dumps(response_body).encode())

    def create_repository(self, request):
        repository_name = f"{request['organization']}/{request['name']}"
        repository_exists = ("models", repository_name) in self.server.repositories
        if not repository_exists:
            self.server.repositories["models", repository_name] = {}
            if request.get("visibility") == "private":
                self.server.private_names.add(repository_name)
        return self.send_content(
            409 if repository_exists else 200, json.dumps({"url": f"{self.server.url}/{repository_name}"}).encode()
        )

    def send_metadata(self, repository_type, repository_name, endpoint, directory):
        files = self.get_readable_files(repository_type, repository_name)
        if files is None:
            return self.send_content(401, error_code="RepoNotFound")
        entries = [
            {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for path, content in files.items()
        ]
        directories = {path.rpartition("/")[0] for path in files} - {""}
        entries += [{"type": "directory", "path": path, "size": 0, "oid": COMMIT_HASH} for path in directories]
        if endpoint == "paths-info":
            response_body = [entry for entry in entries if entry["path"] in parse_qs(self.request_body)["paths"]]
        elif endpoint == "tree":
            if directory and directory not in directories:
                return self.send_content(404, error_code="EntryNotFound")
            is_recursive = not directory and "recursive=true" in self.path.lower()
            response_body = [
                entry for entry in entries if is_recursive or entry["path"].rpartition("/")[0] == directory
            ]
        else:
            response_body = {
                "id": repository_name,
                "sha": COMMIT_HASH,
                "siblings": [{"rfilename": path} for path in files],
            }
            response_body["private"] = repository_name in self.server.private_names
        return self.send_content(200, json.dumps(response_body).encode())

    def send_repository_file(self, repository_type, repository_name, path):
        files = self.get_readable_files(repository_type, repository_name)
        if files is None:
            return self.send_content(401, error_code="RepoNotFound")
        if repository_name in self.server.gated_names:
            return self.send_content(401, error_code="GatedRepo")
        if path not in files:
            return self.send_content(404, error_code="EntryNotFound")
        return self.send_file(f"{repository_name}/{path}", files[path])

    def send_file(self, path, content):
        if self.command == "GET":
            self.server.download_counts[path] += 1
        self.send_content(200, content)

    def send_content(self, status, content=b"", error_code=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", f'"{hashlib.sha1(content).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT_HASH)
        if error_code:
            self.send_header("X-Error-Code", error_code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def run_hub_server(monkeypatch, cache_directory):
    """Yield a running `HubServer` as huggingface_hub's endpoint, with empty caches and no stored token.

    Resolving any other host fails the test before a packet is sent.
    """
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"unexpected connection to {host}")
        return original_getaddrinfo(host, *args, **kwargs)

    with HubServer() as server:
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": cache_directory / "hf",
            "HF_HUB_CACHE": cache_directory / "hf" / "hub",
            "XPROPS_CACHE": cache_directory / "cache",
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        # huggingface_hub reads these variables at import time, so also patch the derived constants.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory / "hf" / "hub"),
            "HF_TOKEN_PATH": str(cache_directory / "hf" / "token"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
