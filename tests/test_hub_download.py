"""Downloading from a local mock of the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from support.commands import get_user_error
from support.hub_models import save_model_with_preprocessor

from bamboo.files import get_cache_directory
from bamboo.pretrained import open_checkpoint

COMMIT = "c0ffee".ljust(40, "0")


class MockHubHandler(BaseHTTPRequestHandler):
    """Serves the directory `model` as org/net. org/old redirects to it."""

    def do_GET(self):
        self.server.requested_paths.append(self.path)
        if self.headers["Authorization"] == "Bearer expired" or "/org/other" in self.path:
            self.send_contents(401, b"")
        elif "/org/old" in self.path:
            self.send_contents(308, b"", Location=self.path.replace("/org/old", "/org/net"))
        elif "/tree/" in self.path:
            entries = []
            for path in Path("model").iterdir():
                entries.append({"type": "file", "path": path.name, "size": 1, "oid": COMMIT})
            self.send_contents(200, json.dumps(entries).encode())
        elif self.path.startswith("/api/"):
            self.send_contents(200, json.dumps({"id": "org/net", "sha": COMMIT}).encode())
        else:
            contents = Path("model", self.path.rpartition("/")[2]).read_bytes()
            self.send_contents(200, contents, ETag=hashlib.sha256(contents).hexdigest())

    def do_HEAD(self):
        self.do_GET()

    def send_contents(self, status, contents, **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(contents), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(contents)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    save_model_with_preprocessor("bert")
    server = ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.requested_paths = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("HF_TOKEN", "test-token")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def assert_loads_served_model(name):
    actual = open_checkpoint(name)
    expected = open_checkpoint("model")
    torch.testing.assert_close(actual.weights, expected.weights)
    assert actual.tokenizer == expected.tokenizer


def test_cached_model_without_tokenizer_json_sends_no_request(hub):
    assert_loads_served_model("org/net")
    hub.requested_paths.clear()

    assert_loads_served_model("org/net")

    assert not hub.requested_paths


def test_offline_mode_uses_only_the_cache(hub, monkeypatch):
    open_checkpoint("org/net")
    hub.requested_paths.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    assert_loads_served_model("org/net")
    assert "HF_HUB_OFFLINE" in get_user_error(open_checkpoint, "org/old")
    assert not hub.requested_paths


def test_permanent_redirect_is_followed(hub):
    assert_loads_served_model("org/old")


def test_public_model_loads_with_expired_token(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "expired")

    assert_loads_served_model("org/net")


@pytest.mark.parametrize("has_safetensors", [True, False])
def test_bin_file_is_downloaded_only_without_safetensors(hub, has_safetensors):
    torch.save(safetensors.torch.load_file("model/model.safetensors"), "model/pytorch_model.bin")
    if not has_safetensors:
        Path("model/model.safetensors").unlink()

    assert_loads_served_model("org/net")

    assert any(path.endswith(".bin") for path in hub.requested_paths) != has_safetensors


def test_unknown_model_error_names_model_and_status(hub):
    message = get_user_error(open_checkpoint, "org/other")

    assert "org/other" in message
    assert "401" in message


def test_connection_error_names_endpoint(hub):
    hub.shutdown()
    hub.server_close()

    assert constants.ENDPOINT in get_user_error(open_checkpoint, "org/net")


@pytest.mark.parametrize("name", ["model/typo", "typo.pt", "./typo", "../typo", "a/b/c"])
def test_mistyped_local_path_sends_no_request(hub, name):
    message = get_user_error(open_checkpoint, name)

    assert str(Path(name)) in message
    assert not hub.requested_paths


def test_unsupported_model_is_rejected_before_downloading_weights(hub):
    Path("model/config.json").write_text('{"model_type": "t5"}')

    assert "t5" in get_user_error(open_checkpoint, "org/net")
    assert not any("safetensors" in path for path in hub.requested_paths)


def test_cache_directory_follows_xdg_cache_home(monkeypatch, tmp_path):
    monkeypatch.delenv("BAMBOO_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert get_cache_directory() == tmp_path / "xdg/bamboo"

    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_directory() == tmp_path / ".cache/bamboo"
