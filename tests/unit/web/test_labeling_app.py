import io

import pytest
import requests
from helpers import create_textured_photo, encode_image
from PIL import Image
from web_helpers import create_session, create_unlabeled_images, read_labels, run_app

from pipeline import InputError
from pipeline.web.labeling_app import THUMBNAIL_SIZE, create_labeling_app, encode_thumbnail
from pipeline.web.server import open_listener

CAT = "images/cat_0.png"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    create_unlabeled_images(directory := tmp_path_factory.mktemp("labeling"), 2)
    create_textured_photo(5, 0).save(directory / "private.png")
    (directory / "labels.csv").write_text("path,label\nprivate.png,cat\n")
    return directory


@pytest.fixture(scope="module")
def url(directory):
    with run_app(create_labeling_app(create_session(directory))) as url:
        yield url


def test_only_the_listed_images_are_served(url, directory):
    assert requests.get(f"{url}/thumbnail", {"name": CAT}).headers["content-type"] == "image/jpeg"
    for name in ("private.png", "images/../private.png", str(directory / "private.png"), "labels.csv"):
        assert requests.get(f"{url}/thumbnail", {"name": name}).status_code == 404
    assert requests.get(f"{url}/static/..%2Fserver.py").status_code == 404


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.com"},
        {"Host": "127.0.0.1.example.com:8700"},
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_other_sites_cannot_read_or_write(url, directory, headers):
    responses = [
        requests.get(f"{url}/api/state", headers=headers),
        requests.get(f"{url}/thumbnail", {"name": CAT}, headers=headers),
        requests.post(f"{url}/api/labels", json={"labels": {CAT: "cat"}}, headers=headers),
    ]
    assert [response.status_code for response in responses] == [403] * 3
    assert CAT not in read_labels(directory)


def test_page_opens_from_a_link_and_through_a_forwarded_port(url):
    page = requests.get(url, headers={"Sec-Fetch-Site": "cross-site"})
    assert page.ok and "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert requests.get(
        f"{url}/api/state", headers={"Host": "localhost:9", "Origin": "http://localhost:9"}
    ).ok


def test_invalid_request_gets_its_cause(url):
    for body, cause in [({"labels": {CAT: "owl"}}, "no class 'owl'"), ({}, "labels: Field required")]:
        response = requests.post(f"{url}/api/labels", json=body)
        assert response.status_code == 400 and cause in response.json()["detail"]


def test_encode_thumbnail_rotates_and_shrinks_a_format_that_browsers_lack():
    (exif := Image.Exif())[0x0112] = 6
    thumbnail = Image.open(
        io.BytesIO(encode_thumbnail(encode_image(Image.new("I;16", (960, 480)), "TIFF", exif=exif), 480))
    )
    assert (thumbnail.format, thumbnail.size) == ("JPEG", (240, THUMBNAIL_SIZE))


def test_open_listener_reports_a_port_in_use(url):
    with pytest.raises(InputError, match=r"already in use.*--port"):
        open_listener("127.0.0.1", int(url.rpartition(":")[2]))
