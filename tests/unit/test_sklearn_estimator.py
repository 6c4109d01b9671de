"""`FewShotClassifier` in scikit-learn's own tools."""

import pickle

import numpy as np
import pandas
import pytest
import sklearn
from classifier_helpers import create_photos, create_pixel_model
from clips import create_clip_directory
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline

from pipeline import Classifier, InputError
from pipeline.sklearn import FewShotClassifier

IMAGES = create_photos(0, 6) + create_photos(1, 6)
LABELS = np.repeat(["dog", "cat"], 6)
GROUPS = np.tile([0, 0, 1, 1, 2, 2], 2)


@pytest.fixture(scope="module")
def model():
    return create_pixel_model()


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    return create_clip_directory(tmp_path_factory.mktemp("clip") / "clip")[0]


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for index, image in enumerate(IMAGES):
        image.save(directory / f"{index:02}.png")
    return sorted(map(str, directory.iterdir()))


def test_probabilities_match_classifier_for_every_form_of_x(model, paths):
    expected = Classifier((IMAGES, LABELS), model, groups=GROUPS).predict_proba(IMAGES)
    series = pandas.Series(paths, index=range(12, 0, -1))
    for samples in (IMAGES, paths, np.array(paths), series, series.to_frame("path"), np.stack(IMAGES)):
        estimator = FewShotClassifier(model).fit(samples, LABELS, GROUPS)
        assert (estimator.predict_proba(samples) == expected).all()
    assert estimator.classes_.tolist() == ["cat", "dog"]


def test_first_axis_is_the_samples_even_for_three_gray_images(model):
    gray = np.stack([image.convert("L") for image in IMAGES])
    assert FewShotClassifier(model).fit(gray, LABELS).predict(gray[5:8]).tolist() == ["dog", "cat", "cat"]


@pytest.mark.parametrize(
    "classes",
    [np.uint8([10, 2]), [1.5, -1.0], [True, False], ["a", ""], [b"b", b"a"], np.array([10, 2], object)],
)
def test_predict_returns_labels_of_the_same_dtype(model, classes):
    labels = np.repeat(classes, 6)
    predicted = FewShotClassifier(model).fit(IMAGES, labels).predict(IMAGES)
    assert predicted.dtype == labels.dtype and (predicted == labels).all()


def test_clone_shares_the_model_and_is_not_fitted(model):
    cloned = clone(FewShotClassifier(model, names=False).fit(IMAGES, LABELS))
    assert cloned.model is model and cloned.names is False
    with pytest.raises(NotFittedError):
        cloned.predict(IMAGES)


def test_pickled_estimator_gives_identical_probabilities(clip_directory):
    estimator = FewShotClassifier(clip_directory).fit(IMAGES, LABELS)
    assert (
        pickle.loads(pickle.dumps(estimator)).predict_proba(IMAGES) == estimator.predict_proba(IMAGES)
    ).all()


def test_folds_share_one_encoder_until_its_directory_is_overwritten(model, paths, tmp_path):
    model.save(tmp_path)
    result = cross_validate(FewShotClassifier(tmp_path), paths, LABELS, cv=3, return_estimator=True)
    assert len({id(estimator.classifier_.model) for estimator in result["estimator"]}) == 1
    create_pixel_model(size=20).save(tmp_path)
    assert FewShotClassifier(tmp_path).fit(paths, LABELS).classifier_.model.config.preparation.size == 20


@pytest.mark.parametrize("is_routing_enabled", [False, True])
def test_groups_reach_fit_in_cross_validation(model, is_routing_enabled):
    options = {"params": {"groups": GROUPS}} | ({} if is_routing_enabled else {"groups": GROUPS})
    with sklearn.config_context(enable_metadata_routing=is_routing_enabled):
        result = cross_validate(
            FewShotClassifier(model), IMAGES, LABELS, cv=GroupKFold(3), return_estimator=True, **options
        )
    assert len(result["estimator"][0].classifier_.head.examples.declared_groups.unique()) == 2


@pytest.mark.slow
def test_cross_val_score_runs_in_two_processes(model, paths):
    scores = cross_val_score(
        FewShotClassifier(model), paths, LABELS, groups=GROUPS, cv=GroupKFold(3), n_jobs=2
    )
    assert scores.tolist() == [1, 1, 1]


def test_grid_search_over_a_pipeline_selects_the_model(model, clip_directory, paths):
    table = pandas.DataFrame({"age": GROUPS, "path": paths})
    steps = make_pipeline(ColumnTransformer([("images", "passthrough", ["path"])]), FewShotClassifier())
    grid = {"fewshotclassifier__model": [model, clip_directory], "fewshotclassifier__names": [True, False]}
    search = GridSearchCV(steps, grid, scoring="neg_log_loss", cv=2, error_score="raise").fit(table, LABELS)
    assert len(set(search.cv_results_["mean_test_score"])) > 1
    assert (search.predict(table) == LABELS).all()


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        (IMAGES, LABELS[:3], "12 images and 3 labels"),
        (IMAGES[:2], [1, np.nan], "y has missing labels"),
        ("a.jpg", ["cat"], "X must be a list of images"),
        (["."], ["cat"], r"X\[0\] is the directory"),
    ],
)
def test_invalid_argument_raises_its_own_message(model, samples, labels, message):
    with pytest.raises(InputError, match=message):
        FewShotClassifier(model).fit(samples, labels)
