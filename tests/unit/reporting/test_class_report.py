"""The page and the text of a `ClassResult` that has only the keys of release 0.3.0."""

import re

from helpers import create_photo

from pipeline.data.labeled_images import LabeledImage
from pipeline.evaluation.results import ClassResult
from pipeline.reporting.confusion import MAX_TABLE_CLASSES, ConfusionMatrix
from pipeline.reporting.html import render_evaluation
from pipeline.reporting.text import format_results


def create_result(class_count):
    """Each class has 3 images, one of which is predicted as the next class. The last class is not scored."""
    pairs = [{"label": f"c{index}", "taken_for": f"c{index + 1}"} for index in range(class_count - 1)]
    return ClassResult.model_validate(
        {
            "metrics": {"accuracy": 0.66667, "ci95": 0.1, "calibration_error": 0.1},
            "interval": [0.6, 0.7],
            "folds": 3,
            "images": 3 * len(pairs),
            "classes": {pair["label"]: {"images": 3, "recall": 0.66667} for pair in pairs},
            "unscored": [pairs[-1]["taken_for"]],
            "curve": [],
            "examples": 2,
            "confusions": [pair | {"images": 1} for pair in pairs],
            "mistakes": [pair | {"file": "a.png", "row": 0, "probability": 0.5} for pair in pairs[:100]],
            "suspects": [],
            "near_copies": [],
        }
    )


def test_confusion_matrix_has_a_column_for_an_unscored_class():
    matrix = ConfusionMatrix.from_result(create_result(3))
    assert matrix.labels == matrix.table_labels == ["c0", "c1", "c2"]
    assert sorted(matrix.list_cells()) == [(0, 0, 2), (0, 1, 1), (1, 1, 2), (1, 2, 1)]


def test_page_of_200_classes_limits_the_table_and_the_errors():
    page = render_evaluation(
        "data", [("old", create_result(200))], [LabeledImage("", create_photo(0, 0), "c0")]
    )
    assert page.count('<th scope="row">') == MAX_TABLE_CLASSES and page.count("<rect") == 2 * 199
    assert page.count('class="error"') == 50 and "the 50 most confident of 199 errors" in page


def test_text_omits_the_precision_and_coverage_that_were_not_stored():
    text = format_results([("old", create_result(3))])
    assert re.search(r"\| c0 +\| 3 +\| 67% +\| - +\| c1 \(1\)", text) and "accepted" not in text
