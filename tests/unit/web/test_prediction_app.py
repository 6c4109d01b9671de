import http.client
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from classifier_helpers import create_examples, create_photos, create_pixel_model
from helpers import create_timm_directory, encode_image
from web_helpers import run_app

from pipeline import Classifier
from pipeline.web.prediction_app import MAX_BODY_BYTES, MAX_IMAGE_COUNT, create_prediction_app

CAT, DOG, OTHER = (encode_image(create_photos(label, 1, first=20)[0]) for label in (0, 1, 9))
ORIGIN = "https://shop.example"


@pytest.fixture(scope="module")
def classifier():
    return Classifier(create_examples(8), create_pixel_model())


@pytest.fixture(scope="module")
def url(classifier):
    with run_app(create_prediction_app(classifier)) as url:
        yield url


def post_images(url, *images, **options):
    files = [("images", (f"{index}.png", image)) for index, image in enumerate(images)]
    return requests.post(f"{url}/predict", files=files, **options)


def get_columns(response, *names):
    return [tuple(row[name] for name in names) for row in response.json()["predictions"]]


def test_body_gets_the_prediction_of_the_classifier(url, classifier):
    [expected] = classifier.predict(CAT, top_k=2)
    response = requests.post(f"{url}/predict?top_k=5", CAT)
    assert get_columns(response, "label", "probability") == expected.top
    assert response.json()["predictions"][0]["similarity"] == expected.similarity


def test_concurrent_requests_get_their_own_answers(url):
    with ThreadPoolExecutor(8) as clients:
        responses = clients.map(lambda image: requests.post(f"{url}/predict", image), [CAT, DOG] * 8)
    assert [get_columns(response, "label") for response in responses] == [[("cat",)], [("dog",)]] * 8


def test_bad_image_does_not_fail_the_others(url):
    response = post_images(url, DOG, b"%PDF-1.7", CAT, OTHER, data={"unknown": "0.05"})
    assert response.status_code == 200
    assert get_columns(response, "query", "path", "label", "error") == [
        (0, "0.png", "dog", ""),
        (1, "1.png", "", "a PDF; export the page as PNG"),
        (2, "2.png", "cat", ""),
        (3, "3.png", "", ""),
    ]


def test_stored_rejection_rate_applies_unless_a_request_overrides_it():
    with run_app(
        create_prediction_app(Classifier(create_examples(8), create_pixel_model(), unknown=0.05))
    ) as url:
        assert get_columns(post_images(url, CAT, OTHER), "label") == [("cat",), ("",)]
        assert get_columns(post_images(url, OTHER, params={"unknown": 0}), "label") != [("",)]


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ({"data": b""}, 422, "an empty file"),
        ({"data": CAT[:200]}, 422, "truncated"),
        ({"data": b"P5 20000 20000 255 "}, 422, "over the limit of 120,000,000 pixels"),
        ({"files": {"file": ("a.txt", b"text")}}, 422, "a.txt: not a JPEG"),
        ({"data": CAT, "params": {"top_k": 0}}, 400, "top_k: Input should be greater"),
        ({"data": CAT, "params": {"unknown": "nan"}}, 400, "unknown: Input should be"),
        ({"data": CAT, "params": {"topk": 2}}, 400, "topk: Extra inputs"),
        ({"files": {"file": CAT}, "data": {"topk": 2}}, 400, "topk: Extra inputs"),
        ({"files": {"file": (None, "cat.png")}}, 400, "the form has no file"),
        ({"files": [("file", CAT)] * (MAX_IMAGE_COUNT + 1)}, 400, f"number of files is {MAX_IMAGE_COUNT}"),
        ({"data": CAT, "headers": {"Content-Type": "multipart/form-data; boundary=x"}}, 400, "multipart"),
        ({"data": CAT, "headers": {"Host": "example.com"}}, 403, "Host header"),
    ],
)
def test_invalid_request_gets_a_4xx_with_its_cause(url, options, status, cause):
    response = requests.post(f"{url}/predict", **options)
    assert response.status_code == status and cause in response.json()["detail"]


@pytest.mark.parametrize("is_chunked", [False, True])
def test_size_limit_applies_before_the_upload_ends(url, is_chunked):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=60)
    connection.putrequest("POST", "/predict")
    connection.putheader(*("Transfer-Encoding", "chunked") if is_chunked else ("Content-Length", 10**12))
    connection.endheaders(b"%x\r\n" % (2 * MAX_BODY_BYTES))
    connection.send(bytes(MAX_BODY_BYTES + 1 if is_chunked else 1))
    response = connection.getresponse()
    assert response.status == 413 and b"50,000,000 bytes" in response.read()
    connection.close()


def test_health_and_openapi_describe_the_server(url):
    assert requests.get(f"{url}/health").json() == {"status": "ok", "labels": ["cat", "dog"]}
    operation = requests.get(f"{url}/openapi.json").json()["paths"]["/predict"]["post"]
    assert [parameter["name"] for parameter in operation["parameters"]] == ["top_k", "unknown"]
    assert operation["requestBody"]["content"].keys() == {"image/*", "multipart/form-data"}
    assert requests.get(f"{url}/docs").status_code == 404  # it would need a CDN


def test_cors_is_enabled_only_for_a_named_origin(url, classifier):
    def get_allowed_origin(url, origin):
        return post_images(url, CAT, headers={"Origin": origin}).headers.get("access-control-allow-origin")

    assert get_allowed_origin(url, ORIGIN) is None
    with run_app(create_prediction_app(classifier, False, [ORIGIN])) as public_url:
        assert get_allowed_origin(public_url, ORIGIN) == ORIGIN
        assert get_allowed_origin(public_url, "https://other.example") is None
        assert requests.get(f"{public_url}/health", headers={"Host": "api.example"}).ok


def test_request_data_is_not_written_to_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("FEWSHOT_CACHE", str(cache := tmp_path / "cache"))
    classifier = Classifier(create_examples(2), create_timm_directory(tmp_path / "encoder"))
    files_before = {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # spooling an upload would fail
    with run_app(create_prediction_app(classifier)) as url:
        assert post_images(url, CAT + bytes(2_000_000)).ok
    assert {path: path.read_bytes() for path in cache.rglob("*") if path.is_file()} == files_before != {}
