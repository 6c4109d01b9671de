"""Labeling sessions on small synthetic images, and an in-process HTTP server."""

import csv
import threading
from contextlib import contextmanager

from classifier_helpers import create_pixel_model
from helpers import create_textured_photo

from pipeline.web.label_file import LabelFile
from pipeline.web.server import create_server, format_url, open_listener
from pipeline.web.session import LabelingSession

CLASSES = ["cat", "dog", "fox"]


def create_unlabeled_images(directory, count=16):
    """Write images/cat_0.png and so on, `count` for each class."""
    (directory / "images").mkdir()
    for index, label in enumerate(CLASSES):
        for number in range(count):
            create_textured_photo(index, number).save(directory / f"images/{label}_{number}.png")


def get_true_label(name):
    return name.rpartition("/")[2].partition("_")[0]


def open_label_file(directory, table="labels.csv", **options):
    return LabelFile(directory / table, sorted(map(str, (directory / "images").iterdir())), **options)


def create_session(directory, classes=CLASSES, model=None, is_embedded=True):
    session = LabelingSession(model or create_pixel_model("ridge"), open_label_file(directory), classes)
    if is_embedded:
        session.pool.embed_images(session.list_images_to_embed())
    return session


def label_correctly(session, names):
    session.record_labels({name: get_true_label(name) for name in names})


def read_labels(directory):
    with (directory / "labels.csv").open(encoding="utf-8") as file:
        return {row["path"]: row["label"] for row in csv.DictReader(file)}


@contextmanager
def run_app(app):
    """Serve `app` on a free loopback port, and yield its URL."""
    server, listener = create_server(app), open_listener("127.0.0.1", 0)
    (thread := threading.Thread(target=server.run, args=[[listener]])).start()
    try:
        yield format_url(listener)
    finally:
        server.should_exit = True
        thread.join()
