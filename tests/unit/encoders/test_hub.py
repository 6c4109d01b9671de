"""Retries and revisions, against a fake model hub on loopback."""

import shutil
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
import torch
from clips import add_hf_tokenizer, create_clip_directory
from helpers import create_timm_directory, run_http_server
from huggingface_hub import constants

from pipeline.core.errors import InputError
from pipeline.core.io import hash_file
from pipeline.core.tensors import hash_serialized_tensors
from pipeline.encoders import hub
from pipeline.encoders.open_clip_loader import find_open_clip_source
from pipeline.encoders.text import embed_class_names
from pipeline.model.loading import load_or_create_model

CPU = torch.device("cpu")
REPOSITORY, WEIGHTS = "owner/model", "open_clip_model.safetensors"
SOURCE = f"hf-hub:{REPOSITORY}"
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40
DROP_CONNECTION = 0


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/COMMIT. `failures` are the statuses of the next requests."""
    state = SimpleNamespace(main=OLD_COMMIT, failures=[], error_code="EntryNotFound", request_count=0)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith(f"/{REPOSITORY}/resolve/"):
                return self.send_error(404)
            state.request_count += 1
            if state.failures:
                status = state.failures.pop(0)
                return None if status == DROP_CONNECTION else self.send_error(status)
            revision, filename = self.path.split("/")[-2:]
            commit = state.main if revision == "main" else revision
            path = tmp_path / commit / filename
            content = path.read_bytes() if path.exists() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", len(content))
            if content:
                self.send_header("ETag", hash_file(path))
            elif state.error_code:
                self.send_header("X-Error-Code", state.error_code)
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with run_http_server(Handler) as url:
        # The client has read HF_ENDPOINT and HF_HOME into these at import.
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 60)
        monkeypatch.setattr(hub, "RETRY_DELAYS_SECONDS", (0, 0, 0))
        yield state


@pytest.fixture
def clip_commits(tmp_path):
    for seed, commit in enumerate([OLD_COMMIT, NEW_COMMIT]):
        add_hf_tokenizer(create_clip_directory(tmp_path / commit, seed)[0])


def test_transient_hub_errors_are_retried(server, clip_commits):
    server.failures = [429, DROP_CONNECTION, 503]
    assert find_open_clip_source(SOURCE) == SOURCE


@pytest.mark.parametrize(
    ("status", "message", "request_count"),
    [
        (429, "HTTP 429.*try again", 4),
        (503, "HTTP 503.*try again", 4),
        (DROP_CONNECTION, "no response", 4),
        (401, "HTTP 401.*HF_TOKEN", 1),
        (403, "HTTP 403.*HF_TOKEN", 1),
    ],
)
def test_hub_error_reports_its_status_without_falling_back_to_timm(
    server, tmp_path, status, message, request_count
):
    create_timm_directory(create_clip_directory(tmp_path / OLD_COMMIT)[0])  # a repository in both formats
    server.failures = [status] * request_count
    with pytest.raises(InputError, match=f"open_clip_config.json from {REPOSITORY}.*{message}"):
        load_or_create_model(SOURCE, CPU)
    assert server.request_count == request_count


def test_fetch_file_returns_none_only_for_a_404_on_the_file(server):
    server.error_code = "RevisionNotFound"
    with pytest.raises(InputError, match=r"HTTP 404.*revision 'v9'"):
        hub.fetch_file(f"{SOURCE}@v9", "config.json")
    for server.error_code in (None, "EntryNotFound"):
        assert hub.fetch_file(SOURCE, "config.json") is None


@pytest.mark.parametrize("error_code", [None, "EntryNotFound"])
def test_cached_timm_model_records_its_commit_and_needs_no_network(server, tmp_path, error_code):
    create_timm_directory(tmp_path / OLD_COMMIT)
    server.error_code = error_code
    online = load_or_create_model(SOURCE, CPU).model
    assert online.config.architecture["source"] == f"{SOURCE}@{OLD_COMMIT}"
    server.failures = [DROP_CONNECTION] * 100
    assert hash_serialized_tensors(
        load_or_create_model(SOURCE, CPU).model.state_dict()
    ) == hash_serialized_tensors(online.state_dict())


def test_saved_model_embeds_names_with_its_own_commit_after_main_moves(server, clip_commits, tmp_path):
    load_or_create_model(SOURCE, CPU).model.save(tmp_path / "saved")
    server.main = NEW_COMMIT
    shutil.rmtree(tmp_path / "cache")  # as on another machine
    assert load_or_create_model(SOURCE, CPU).model.config.architecture["text"] == f"{SOURCE}@{NEW_COMMIT}"
    vectors = load_or_create_model(str(tmp_path / "saved"), CPU).model.embed_names(["cat"])
    assert vectors.equal(embed_class_names(str(tmp_path / OLD_COMMIT), ["cat"], CPU))


def pin_repository(monkeypatch, directory):
    revision = hub.PinnedRevision(directory.name, WEIGHTS, hash_file(directory / WEIGHTS))
    monkeypatch.setitem(hub.PINNED_REVISIONS, REPOSITORY, revision)


def test_pinned_encoder_ignores_main(server, clip_commits, tmp_path, monkeypatch):
    server.main = NEW_COMMIT
    load_or_create_model(SOURCE, CPU)
    pin_repository(monkeypatch, tmp_path / OLD_COMMIT)
    expected = load_or_create_model(str(tmp_path / OLD_COMMIT), CPU).model
    assert hash_serialized_tensors(
        load_or_create_model(SOURCE, CPU).model.state_dict()
    ) == hash_serialized_tensors(expected.state_dict())


def test_pinned_weights_cached_under_another_commit_need_no_request(server, tmp_path, monkeypatch):
    shutil.copytree(create_clip_directory(tmp_path / OLD_COMMIT)[0], tmp_path / NEW_COMMIT)
    load_or_create_model(SOURCE, CPU)
    pin_repository(monkeypatch, tmp_path / NEW_COMMIT)
    server.request_count = 0
    load_or_create_model(SOURCE, CPU)
    assert server.request_count == 0
