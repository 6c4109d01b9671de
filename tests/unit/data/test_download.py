import gzip
import hashlib
import socket
import zipfile
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import run_http_server

from pipeline.core.errors import InputError
from pipeline.data.download import Archive, fetch_archive

CONTENT = b"archive" * 1000
CHECKSUM = f"md5:{hashlib.md5(CONTENT).hexdigest()}"


@pytest.fixture(autouse=True)
def disable_mirror_and_backoff(monkeypatch):
    monkeypatch.delenv("FEWSHOT_MIRROR", raising=False)
    monkeypatch.setattr("pipeline.data.download.RETRY_BACKOFF_SECONDS", 0)


@pytest.fixture
def unreachable_url():
    """A URL whose port is reserved for the test, and accepts no connection."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}/a.zip"


def serve_bodies(*bodies):
    """Send one body per request, always with the Content-Length of CONTENT."""
    remaining = list(bodies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", len(CONTENT))
            self.end_headers()
            self.wfile.write(remaining.pop(0))

    return run_http_server(Handler)


def serve_ranges(responses, request_headers, **extra_headers):
    """Serve range requests. A response is (file content, bytes to send before disconnecting)."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            content, max_bytes = responses.pop(0)
            etag = f'"{hashlib.md5(content).hexdigest()}"'
            request_headers.append(self.headers)
            start = int(self.headers["Range"][6:-1]) if self.headers["If-Range"] == etag else 0
            self.send_response(206 if start else 200)
            headers = {"ETag": etag, "Content-Length": len(content) - start} | extra_headers
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content[start:][:max_bytes])

    return run_http_server(Handler)


def test_fetch_archive_retries_truncated_download_and_caches_it(tmp_path):
    with serve_bodies(CONTENT[:10], CONTENT) as url:
        archive = Archive(url=f"{url}/a.zip", checksum=CHECKSUM)
        fetch_archive(archive, tmp_path)
    assert fetch_archive(archive, tmp_path).read_bytes() == CONTENT


@pytest.mark.parametrize("final_content", [CONTENT, CONTENT.upper()], ids=["unchanged", "changed"])
def test_fetch_archive_resumes_earlier_download_only_if_etag_matches(tmp_path, final_content):
    responses = [*[(CONTENT, 1500)] * 4, *[(CONTENT, 0)] * 2, (final_content, None)]
    request_headers = []
    with serve_ranges(responses, request_headers) as url:
        with pytest.raises(InputError, match="cannot fetch"):
            fetch_archive(Archive(url=f"{url}/a.zip"), tmp_path)
        assert fetch_archive(Archive(url=f"{url}/a.zip"), tmp_path).read_bytes() == final_content
    assert request_headers[-1]["Range"] == "bytes=6000-"
    assert request_headers[-1]["User-Agent"] == "fewshot-pipeline"


def test_fetch_archive_ignores_gzip_content_encoding(tmp_path):
    compressed = gzip.compress(CONTENT)
    with serve_ranges([(compressed, None)], [], **{"Content-Encoding": "gzip"}) as url:
        assert fetch_archive(Archive(url=f"{url}/a.tgz"), tmp_path).read_bytes() == compressed


@pytest.mark.parametrize(
    ("body", "message"),
    [(CONTENT[:10], "cannot fetch"), (CONTENT.upper(), "does not match the checksum")],
    ids=["truncated", "corrupt"],
)
def test_fetch_archive_does_not_cache_invalid_download(tmp_path, body, message):
    with serve_bodies(body, body, body) as url, pytest.raises(InputError, match=message):
        fetch_archive(Archive(url=f"{url}/a.zip", checksum=CHECKSUM), tmp_path)
    assert not list(tmp_path.rglob("a.zip"))


def test_fetch_archive_connection_error_names_file_url_and_mirror(tmp_path, unreachable_url):
    with pytest.raises(InputError, match=f"a.zip from {unreachable_url}.*FEWSHOT_MIRROR"):
        fetch_archive(Archive(url=unreachable_url, checksum=CHECKSUM), tmp_path)


def test_fetch_archive_downloads_from_mirror_url(tmp_path, monkeypatch, unreachable_url):
    with serve_bodies(CONTENT) as url:
        monkeypatch.setenv("FEWSHOT_MIRROR", url + "/")
        assert (
            fetch_archive(Archive(url=unreachable_url, checksum=CHECKSUM), tmp_path).read_bytes() == CONTENT
        )


def test_fetch_archive_accepts_repacked_zip_only_with_same_images(tmp_path, monkeypatch, unreachable_url):
    monkeypatch.setenv("FEWSHOT_MIRROR", str(tmp_path))
    png_sha256 = hashlib.sha256(b"a.png\0ink").hexdigest()
    archive = Archive(url=unreachable_url, checksum=CHECKSUM, png_sha256=png_sha256)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as repacked:
        repacked.writestr("a.png", "ink")
    assert fetch_archive(archive, tmp_path / "first_cache").exists()
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as repacked:
        repacked.writestr("b.png", "more")
    with pytest.raises(InputError, match="does not match the checksum"):
        fetch_archive(archive, tmp_path / "second_cache")
