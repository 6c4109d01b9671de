"""`Prediction`, and the CSV and JSON writers."""

import csv
import io
import json

import pandas
import pytest

from pipeline.prediction.output import Prediction, write_csv, write_json

TOP = [("a", 0.75), ("b", 0.25)]


@pytest.mark.parametrize(
    "other",
    [
        Prediction("other.png", TOP, [0.9, 0.1]),
        Prediction("1.png", [("a", 0.75), ("c", 0.25)], [0.9, 0.1]),
        Prediction("1.png", [("a", 0.75), ("b", 0.2)], [0.9, 0.1]),
        Prediction("1.png", TOP[:1], [0.9]),
        Prediction("1.png", TOP, [0.9, 0.2]),
        Prediction("1.png", TOP, [0.9, float("nan")]),
        Prediction("1.png", TOP, [0.9, 0.1], known=False),
        "1.png",
    ],
)
def test_prediction_equality_includes_top_and_similarities(other):
    prediction = Prediction("1.png", TOP, [0.9, 0.1])
    assert prediction == Prediction("1.png", list(TOP), [0.9, 0.1])
    assert prediction != other


def test_prediction_equality_treats_nans_as_equal():
    first, second = (Prediction("1.png", TOP, [float("nan"), float("nan")]) for _ in range(2))
    assert first == second


def test_dataframe_of_predictions_has_four_columns():
    table = pandas.DataFrame([Prediction("1.png", TOP, [0.9, 0.1])])
    assert list(table) == ["path", "label", "probability", "similarity"]
    assert table.values.tolist() == [["1.png", "a", 0.75, 0.9]]


def test_write_csv_escapes_formulas_and_write_json_does_not():
    predictions = [Prediction("@a.png", [("=1+1", 0.75), ("007", 0.25)])]
    csv_file, json_file = io.StringIO(), io.StringIO()
    assert write_csv(predictions, csv_file) == write_json(predictions, json_file) == 2
    assert csv_file.getvalue() == "path,label,probability\n'@a.png,'=1+1,0.750000\n'@a.png,007,0.250000\n"
    assert json.loads(json_file.getvalue())[0] == {"path": "@a.png", "label": "=1+1", "probability": 0.75}


def test_write_csv_quotes_carriage_returns():
    file = io.StringIO(newline="")
    write_csv([Prediction("a\r=1+1.png", [("b\r@c", 1.0)])], file)
    file.seek(0)
    assert list(csv.reader(file))[1:] == [["a\r=1+1.png", "b\r@c", "1.000000"]]
