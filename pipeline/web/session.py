"""The labeling loop: suggest a batch, record the decisions, refit. It knows nothing of HTTP."""

import itertools
import threading
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import InputError
from ..core.formatting import format_list
from ..core.io import hash_file, hash_values
from ..data.layouts.csv_parser import normalize_spaces
from ..data.layouts.filesystem import normalize_unicode
from ..model.model import Model
from ..model.serialization import save_model
from ..model.storage import CONFIG_FILE
from .assessment import Assessment
from .image_pool import ImagePool
from .label_file import Decision, LabelFile
from .learner import Learner, Predictions, Snapshot

BATCH_SIZE = 12
RANDOM_COUNT = 3  # of each batch, for the accuracy estimate
MIN_CHOICE_COUNT = 24  # the first batch waits until this many undecided images are embedded
MAX_LISTED_IMAGES = 96  # in each list of `get_state`
MAX_CLASS_NAME_LENGTH = 200


@dataclass
class Batch:
    """The images that the user is asked to label."""

    names: list[str] = field(default_factory=list)
    random_names: list[str] = field(default_factory=list)
    predictions: Predictions = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)  # when the predictions were made


@dataclass
class Edit:
    """An entry of the undo stack."""

    before: dict[str, Decision]
    after: dict[str, Decision]
    classes_before: list[str]
    classes_after: list[str]
    batch: Batch


class LabelingSession:
    """An active learning loop over a label table. Threads may share it, and processes may share the table.

    The images have a fixed pseudorandom order, from the hashes of their names. The longest prefix of it
    without an undecided image is a random sample, whichever session labeled it. The images are also embedded
    in that order, so the first batches are representative.

    Args:
        model: Embeds the images. The caller fills `pool`.
        file: The table, with the names of the images to label.
        class_names: Classes to add, unless an earlier session was given them too.
        seed: Selects the order.
    """

    def __init__(self, model: Model, file: LabelFile, class_names: Sequence[str] = (), seed: int = 0) -> None:
        if model.config.attributes:
            raise InputError("this model classifies from class attributes, so it takes no examples")
        self.file, self.pool = file, ImagePool(model, file.directory)
        self.learner = Learner(self.pool, file, seed)
        self.names = dict.fromkeys(sorted(file.names, key=lambda name: hash_values(seed, name)))
        self.batch, self.assessment = Batch(), Assessment()
        self._edits: list[Edit] = []
        self._assessed_snapshot: Snapshot | None = None
        self._batch_lock, self._assessment_lock, self._save_lock = (threading.Lock() for _ in range(3))
        with file.lock():
            sidecar, class_names = file.sidecar, list(map(normalize_class_name, class_names))
            new_names = [name for name in class_names if name not in sidecar.initial_classes]
            sidecar.classes = list(dict.fromkeys(sidecar.classes + new_names))
            sidecar.initial_classes += new_names
            file.write({})

    def list_images_to_embed(self) -> list[str]:
        """List the labeled images, which the first predictions need, and then the others."""
        with self.file.lock():
            return list(self.file.get_labels() | self.names)

    def record_labels(self, labels: Mapping[str, str | None], overwrite: bool = True) -> None:
        """Write confirmed labels.

        Args:
            labels: By image name. None skips the image.
            overwrite: Whether to change images that already have a decision, perhaps from another tab.
        """
        with self.file.lock():
            classes, decisions = self.file.list_classes(), {}
            for name, label in labels.items():
                if name not in self.names:
                    raise InputError(f"{name} is not one of the images to label")
                if label is not None and label not in classes:
                    raise InputError(f"there is no class {label!r}; it may have been renamed in another tab")
                current = self.file.get_decision(name)
                if not overwrite and any(current):
                    continue
                if label is None and current.label and self.file.has_other_cells(name):
                    raise InputError(f"the row of {name} has other columns; remove it in the table itself")
                is_reviewed = bool(current.label) and name in self.assessment.suspects
                decisions[name] = (
                    Decision(None if current.label else current.label, "skipped")
                    if label is None
                    else Decision(label, "reviewed" if is_reviewed else None)
                )
            self._apply_edit(decisions, classes)

    def add_class(self, name: str) -> None:
        """Add a class without images."""
        with self.file.lock():
            self._apply_edit({}, [*self.file.list_classes(), normalize_class_name(name)])

    def rename_class(self, name: str, new_name: str) -> None:
        """Rename a class in every row, or merge it into the class `new_name`."""
        new_name = normalize_class_name(new_name)
        with self.file.lock():
            images = [image for image, label in self.file.get_labels().items() if label == name]
            decisions = {image: self.file.get_decision(image)._replace(label=new_name) for image in images}
            classes = self.file.list_classes()
            self._apply_edit(decisions, [new_name if each == name else each for each in classes])

    def remove_class(self, name: str) -> None:
        """Remove a class that has no images."""
        with self.file.lock():
            if name in self.file.get_labels().values():
                raise InputError(f"the class {name!r} has images; rename it to another class to merge them")
            self._apply_edit({}, [each for each in self.file.list_classes() if each != name])

    def undo_edit(self) -> list[str]:
        """Revert this session's last edit, except where another writer has changed it since.

        Returns:
            The names of the images that were reverted.
        """
        with self.file.lock():
            if not self._edits:
                return []
            edit = self._edits[-1]
            decisions = {
                name: decision
                for name, decision in edit.before.items()
                if self.file.get_decision(name) == edit.after[name]
            }
            later_classes = [name for name in self.file.list_classes() if name not in edit.classes_after]
            self.file.sidecar.classes = list(dict.fromkeys(edit.classes_before + later_classes))
            self.file.write(decisions)
            self.batch = self._edits.pop().batch
            return list(decisions)

    def _apply_edit(self, decisions: Mapping[str, Decision], classes: list[str]) -> None:
        after = {name: each for name, each in decisions.items() if each != self.file.get_decision(name)}
        before = {name: self.file.get_decision(name) for name in after}
        edit = Edit(before, after, self.file.list_classes(), list(dict.fromkeys(classes)), self.batch)
        if after or edit.classes_before != edit.classes_after:
            self.file.sidecar.classes = edit.classes_after
            self.file.write(after)
            self._edits.append(edit)

    def suggest_batch(self, random_count: int = RANDOM_COUNT) -> Batch:
        """Refit, and replace `batch` with the most useful undecided images and `random_count` random ones."""
        with self._batch_lock:
            snapshot = self.take_snapshot()
            names = self.learner.select_images(snapshot, BATCH_SIZE - random_count)
            # If only near-duplicates remain, random images fill the batch.
            remaining = (name for name in snapshot.undecided if name not in names)
            random_names = list(itertools.islice(remaining, BATCH_SIZE - len(names)))
            names += random_names
            predictions = self.learner.predict_labels(snapshot, names)
            # Images with the same prediction are easier to check side by side.
            order = {label: index for index, label in enumerate(snapshot.classes)}
            names.sort(key=lambda name: order[predictions[name][0]] if predictions else 0)
            self.batch = Batch(names, random_names, predictions, snapshot.classes)
            return self.batch

    def update_predictions(self) -> None:
        """Predict the batch again if the classes have changed. Otherwise it stays as the user has seen it."""
        with self._batch_lock:
            snapshot, batch = self.take_snapshot(), self.batch
            if snapshot.classes != batch.classes or not batch.predictions:
                batch.predictions = self.learner.predict_labels(snapshot, batch.names)
                batch.classes = snapshot.classes

    def update_assessment(self) -> Assessment:
        """Calibrate and cross-validate, which takes many fits and so is not part of `suggest_batch`."""
        with self._assessment_lock:
            if (snapshot := self.take_snapshot()) != self._assessed_snapshot:
                self.assessment, self._assessed_snapshot = self.learner.assess_labels(snapshot), snapshot
            return self.assessment

    def save_classifier(self) -> Path:
        """Save a classifier beside the table, and return its directory.

        It replaces only the classifier that was last saved from this table, and only if that is unchanged.
        """
        with self._save_lock:
            with self.file.lock():
                names, saved_hash = list(self.file.get_labels()), self.file.sidecar.saved_classifier_hash
            if self.pool.is_embedding and not all(map(self.pool.is_processed, names)):
                raise InputError("the labeled images are still being embedded; try again in a moment")
            self.pool.embed_images(names)  # rows that another process added
            if errors := [f"{name}: {self.pool.errors[name]}" for name in names if name in self.pool.errors]:
                raise InputError(f"cannot use these images; fix or remove their rows:{format_list(errors)}")
            model, head = self.learner.fit_classifier(self.take_snapshot())
            save_model(model, directory := _find_output_directory(self.file.path, saved_hash), head)
            with self.file.lock():
                self.file.sidecar.saved_classifier_hash = hash_file(directory / CONFIG_FILE)
                self.file.write({})
            return directory

    def get_state(self) -> dict[str, Any]:
        """Describe the session for the page, in JSON types."""
        with self.file.lock():
            labels, classes, marks = self.file.get_labels(), self.file.list_classes(), self.file.sidecar.marks
        batch, assessment, pool = self.batch, self.assessment, self.pool
        counts = Counter(labels.values())
        skipped = [name for name, mark in marks.items() if mark == "skipped" and name not in labels]
        choice_count = len(pool.images) - len(labels) - len(skipped)  # labeled images are embedded first
        suspects = {
            name: (suspect.predicted_label, suspect.probability)
            for name, suspect in assessment.suspects.items()
            if labels.get(name) == suspect.label and marks.get(name) != "reviewed"
        }

        def describe_view(names: Iterable[str], predictions: Predictions) -> dict[str, Any]:
            names = [name for name in names if name in self.names]
            images = [
                {
                    "name": name,
                    "label": labels.get(name),
                    "is_skipped": marks.get(name) == "skipped" and name not in labels,
                    "is_random": name in batch.random_names,
                    "prediction": predictions[name] if predictions.get(name, [""])[0] in classes else None,
                }
                for name in names[:MAX_LISTED_IMAGES]
            ]
            return {"count": len(names), "images": images}

        return {
            "table": str(self.file.path),
            "classes": [{"name": name, "count": counts[name]} for name in classes],
            "views": {
                "batch": describe_view(batch.names, batch.predictions),
                "suspects": describe_view(suspects, suspects),
                "labeled": describe_view(reversed(labels), {}),
                "skipped": describe_view(reversed(skipped), {}),
            },
            "accuracy": assessment.accuracy and asdict(assessment.accuracy),
            "can_undo": bool(self._edits),
            "image_count": len(self.names),
            "embedded_count": sum(map(pool.is_processed, self.names)),
            "is_embedding": pool.is_embedding,
            "is_ready": not pool.is_embedding or choice_count >= MIN_CHOICE_COUNT,
            "failure": pool.failure,
            "errors": [f"{name}: {cause}" for name, cause in list(pool.errors.items())[:MAX_LISTED_IMAGES]],
            "error_count": len(pool.errors),
        }

    def take_snapshot(self) -> Snapshot:
        """Read the current decisions, and find the random sample among them."""
        with self.file.lock():
            classes, rows, marks = self.file.list_classes(), self.file.rows, self.file.sidecar.marks
        images, errors, duplicates = self.pool.images, self.pool.errors, self.pool.duplicates
        examples = {name: row for name, (row, *_) in rows.items() if row.label and name in images}
        examples = {name: row for name, row in examples.items() if not row.is_test}
        labeled_hashes = {images[name].pixel_hash for name in examples}
        sample, undecided, is_in_prefix = [], [], True
        for name in self.names:
            if name in examples:
                sample += [name] * is_in_prefix
            elif name in errors or marks.get(name) == "skipped" or (name in rows and rows[name][0].label):
                continue
            elif name not in images:
                is_in_prefix = False
            elif name not in duplicates and images[name].pixel_hash not in labeled_hashes:
                undecided.append(name)
                is_in_prefix = False
        return Snapshot(classes, examples, set(sample), undecided)


def normalize_class_name(name: str) -> str:
    """Return a name as a label table would read it back, and refuse one that it cannot hold."""
    name = normalize_spaces(normalize_unicode(name)).strip()
    if not 0 < len(name) <= MAX_CLASS_NAME_LENGTH or {"Cc", "Cs"} & set(map(unicodedata.category, name)):
        raise InputError(
            f"a class name must have 1 to {MAX_CLASS_NAME_LENGTH} characters and no control character, "
            f"not {name!r:.60}"
        )
    return name


def _find_output_directory(table_path: Path, saved_hash: str) -> Path:
    """Return labels-classifier, or if that belongs to something else, labels-classifier-2 and so on."""
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    directories = (table_path.with_name(f"{table_path.stem}-classifier{suffix}") for suffix in suffixes)
    return next(
        directory
        for directory in directories
        if not directory.exists()
        or ((directory / CONFIG_FILE).is_file() and hash_file(directory / CONFIG_FILE) == saved_hash)
    )
