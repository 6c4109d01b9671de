"""Both pages in Chromium, with real key and mouse events."""

import json

import pytest
from browser import Browser, open_browser
from classifier_helpers import create_photos, create_pixel_model
from helpers import create_textured_photo, wait_until
from web_helpers import CLASSES, create_session, create_unlabeled_images, get_true_label, read_labels, run_app

from pipeline import Classifier
from pipeline.web.labeling_app import create_labeling_app
from pipeline.web.prediction_app import create_prediction_app

pytestmark = pytest.mark.slow
MARKUP = "<img src=x onerror=document.title=1>"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser"), 1366, 768) as browser:
        yield browser


def wait_for_text(browser, selector, text):
    browser.wait_for_script(f"document.querySelector({selector!r})?.textContent.includes({json.dumps(text)})")


def wait_for_cards(browser, selector, count):
    """Return the names of the matching cards' images, once `count` of them have loaded."""
    images = f"[...document.querySelectorAll('{selector} img')]"
    browser.wait_for_script(f"{images}.filter(image => image.naturalWidth).length === {count}")
    return browser.evaluate_script(f"{images}.map(image => image.alt)")


def wait_for_labels(directory, expected):
    wait_until(lambda: read_labels(directory) == expected, 30, 0.03)


def test_labeling_page_leads_from_no_classes_to_a_saved_classifier(browser, tmp_path):
    create_unlabeled_images(tmp_path)
    with run_app(create_labeling_app(create_session(tmp_path, []))) as url:
        browser.open_page(url)
        names, classes = wait_for_cards(browser, ".card", 12), []
        for name in names:  # a class is typed once, and then has a number key
            if (label := get_true_label(name)) in classes:
                browser.press_keys(str(classes.index(label) + 1))
            else:
                browser.press_keys("n", *label, "Enter")
                classes.append(label)
                wait_for_text(browser, "#classes", label)
        wait_for_labels(tmp_path, labels := {name: get_true_label(name) for name in names})

        browser.press_keys("Enter", "1")  # the second key is too early, and must label nothing
        names = wait_for_cards(browser, ".pending", 12)
        browser.press_keys("Enter", repeat=True)
        browser.press_keys("Enter", "s", "ArrowRight", "n", *"ox", "Enter")
        wait_for_labels(tmp_path, labels | {names[0]: get_true_label(names[0]), names[3]: "fox"})
        browser.press_keys("u")
        wait_for_labels(tmp_path, labels | {names[0]: get_true_label(names[0])})
        browser.reload_page()
        assert wait_for_cards(browser, ".skipped", 1) == [names[1]]
        browser.press_keys("Enter", shift=True)
        wait_for_labels(tmp_path, labels | {name: get_true_label(name) for name in names if name != names[1]})

        wait_for_cards(browser, ".pending", 12)
        browser.click_element("#next")
        wait_for_text(browser, "#accuracy", "100%")
        wait_for_text(browser, "#accuracy-note", "95% interval")
        browser.click_element("#save")
        wait_for_text(browser, "#saved", "labels-classifier")
    assert Classifier.load(tmp_path / "labels-classifier").labels == CLASSES
    wait_for_text(browser, "#alert", "The server is not running")


def test_labeling_page_corrects_by_mouse_and_shows_markup_as_text_in_two_tabs(browser, tmp_path):
    create_unlabeled_images(tmp_path, 8)
    create_textured_photo(0, 50).save(tmp_path / (mislabeled := f"images/cat_{MARKUP}&#.png"))
    session = create_session(tmp_path)
    labels = {name: get_true_label(name) for name in session.names}
    session.record_labels(labels | {mislabeled: "dog"})
    with run_app(create_labeling_app(session)) as url:
        browser.open_page(url)
        wait_for_text(browser, "[data-view=suspects]", "1")
        browser.click_element("[data-view=suspects]")
        assert wait_for_cards(browser, ".suspect", 1) == [mislabeled]
        browser.click_element(".card .choose")
        browser.click_element("#picker li")
        wait_for_labels(tmp_path, labels)

        (second_tab := Browser(browser.process)).open_page(url)
        wait_for_text(second_tab, "#classes", "cat")
        second_tab.move_mouse("#classes li")
        second_tab.click_element("#classes .rename")
        second_tab.press_keys(*MARKUP, "Enter")
        wait_for_labels(tmp_path, {name: label.replace("cat", MARKUP) for name, label in labels.items()})
        second_tab.send_command("Page.close")
        wait_for_text(browser, "#classes", MARKUP)
        browser.click_element("[data-view=labeled]")
        wait_for_text(browser, "#grid", MARKUP)
        assert (
            browser.evaluate_script("document.querySelector('[src=x]') ?? document.title") == "fewshot label"
        )


def test_prediction_page_shows_the_labels_or_the_cause(browser, tmp_path):
    classifier = Classifier({MARKUP: create_photos(0, 4), "dog": create_photos(1, 4)}, create_pixel_model())
    create_textured_photo(0, 9).save(tmp_path / "new.png")
    (tmp_path / "new.pdf").write_text("%PDF")
    with run_app(create_prediction_app(classifier)) as url:
        browser.open_page(url)
        browser.wait_for_script("document.querySelector('input')?.onchange")
        file_input = browser.send_command("Runtime.evaluate", expression="document.querySelector('input')")
        for name, selector, text in [("new.png", "#rows li", MARKUP), ("new.pdf", "#alert", "a PDF")]:
            files, object_id = [str(tmp_path / name)], file_input["result"]["objectId"]
            browser.send_command("DOM.setFileInputFiles", files=files, objectId=object_id)
            wait_for_text(browser, selector, text)
