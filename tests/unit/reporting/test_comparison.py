"""Run groups, their confidence intervals, and the formats of a comparison."""

import csv

import numpy as np
import pytest
from scipy import stats

from pipeline.reporting.comparison import Comparison, format_csv, format_latex, format_markdown
from pipeline.reporting.estimates import estimate_accuracy, estimate_difference
from pipeline.reporting.html import render_comparisons
from pipeline.reporting.run_groups import InputHash, Run, Scores, Task, group_runs
from pipeline.reporting.tables import format_estimate


def create_run(name, accuracies, seed=0, code="a", image_hash="same", unit="episodes", **params):
    scores = {"5way_1shot": Scores(np.array([accuracies], float), unit, image_hash)}
    inputs = {"test images": InputHash(image_hash, ("data.",))}
    return Run(name, seed, {"model.method": "m"} | params, scores, inputs, environment={"code": code})


def compare_runs(*runs):
    groups = group_runs(list(runs))
    return [Comparison("Test", groups, groups[0])]


def get_experiments_by_group(*runs):
    return {group.name: " ".join(group.experiment_names) for group in group_runs(list(runs))}


def test_intervals_match_scipy():
    baseline, candidate = np.random.default_rng(0).random((2, 4, 50))

    def compute_upper_limit(first, second, pairing_key="same"):
        estimate = estimate_difference(
            Scores(first, "episodes", "same"), Scores(second, "episodes", pairing_key)
        )
        return estimate.value + estimate.half_width

    def compute_welch_limit(first, second):
        return pytest.approx(stats.ttest_ind(second, first, equal_var=False).confidence_interval().high)

    paired_limit = stats.ttest_rel(candidate[0], baseline[0]).confidence_interval().high
    assert compute_upper_limit(baseline[:1], candidate[:1]) == pytest.approx(paired_limit)
    assert compute_upper_limit(baseline, candidate[:3]) == compute_welch_limit(
        baseline.mean(1), candidate[:3].mean(1)
    )
    unpaired_limit = compute_upper_limit(baseline[:1], candidate[:1, :20], "other")
    assert unpaired_limit == compute_welch_limit(baseline[0], candidate[0, :20])
    assert compute_upper_limit(baseline, candidate, "other") > compute_upper_limit(baseline, candidate)
    accuracy = estimate_accuracy(Scores(baseline, "episodes", ""))
    expected = stats.ttest_1samp(baseline.mean(1), 0).confidence_interval().high
    assert accuracy.value + accuracy.half_width == pytest.approx(expected)


def test_tables_name_the_unit_of_each_interval():
    runs = (
        create_run("a", [0.2, 0.8], x=1),
        create_run("b", [0.3, 0.9], x=2),
        create_run("c", [0.4, 1.0], 1, x=2),
        create_run("d", [0.2, 0.8], 2, x=2),
    )
    text = format_markdown(compare_runs(*runs))
    assert "| 1 | 50.00 ± 58.80           | episodes         | 1 " in text
    assert "| 2 | 60.00 ± 58.80 (± 24.84) | episodes (seeds) | 3     | b c d " in text
    assert "| 2 | +10.00 ± 0.00 | episodes |" in text and "excludes training variance" in text


def test_interval_over_episodes_is_shown_beside_the_one_over_classes():
    accuracies, recalls = np.tile([0.7, 0.9], 5000), np.linspace(0.6, 1, 20)
    run = create_run("a", accuracies)
    run.scores["5way_1shot"].class_recalls = recalls[None]
    assert "80.00 ± 0.20 (± 5.83) | episodes (episodes and classes)" in format_markdown(compare_runs(run))
    [row] = csv.DictReader(format_csv(compare_runs(run)).splitlines())
    assert float(row["5way_1shot.ci95_episodes"]) == pytest.approx(1.96 * stats.sem(accuracies), abs=1e-5)
    assert float(row["5way_1shot.ci95"]) == pytest.approx(
        stats.t.ppf(0.975, 19) * stats.sem(recalls), abs=1e-3
    )


def test_two_seeds_give_both_accuracies_and_no_interval_over_seeds():
    runs = create_run("a", [0.81, 0.83] * 50), create_run("b", [0.87, 0.89] * 50, 1)
    text = format_markdown(compare_runs(*runs))
    assert "| 85.00 ± 0.20 | episodes | 2 " in text
    assert "Two seeds are too few" in text and "82.00 and 88.00" in text


@pytest.mark.parametrize("accuracy", [0.993947, 0.993953])
def test_accuracy_is_rounded_as_in_the_report(accuracy):
    expected = format_estimate(0.99395, 0)  # metrics.json has five decimals
    assert expected in format_markdown(compare_runs(create_run("a", [accuracy, accuracy])))


def test_parameter_resolved_from_auto_gets_a_column_after_the_requested_ones():
    runs = [
        create_run(method, [0, 1], **{"train.lr": lr, "model.method": method, "train.way": 5})
        for method, lr in (("m", 0.03), ("n", 0.001))
    ]
    for run in runs:
        run.resolved_params = dict(reversed(run.resolved_params.items()))
        run.requested_params = {"model.method": run.name, "train.lr": "auto"}
    assert list(get_experiments_by_group(*runs)) == [
        "model.method=m, train.lr=0.03",
        "model.method=n, train.lr=0.001",
    ]


def create_sweep(gain):
    """Three seeds each of two distances."""
    return [
        create_run(f"{name}{seed}", [0.5 + offset + seed / 100] * 2, seed, **{"model.distance": distance})
        for name, distance, offset in (("slung-oafs", "euclidean", 0), ("pursy-choc", "cosine", gain))
        for seed in range(3)
    ]


def test_runs_that_differ_only_in_seed_share_a_row():
    text = format_markdown(compare_runs(*create_sweep(0.01)))
    assert "pursy-choc0 pursy-choc1 pursy-choc2" in text
    assert "+1.00 ± 2.27 ≈" in text and "training variance" not in text


@pytest.mark.parametrize(
    ("gain", "expected"),
    [
        (
            0.01,
            "highest mean test accuracy, 1.00 points above model.distance=euclidean, which is not",
        ),
        (-0.1, "10.00 points above model.distance=cosine, and is significantly better in 1 of 1 setting."),
    ],
)
def test_page_states_the_conclusion_before_the_tables(gain, expected):
    assert expected in render_comparisons(compare_runs(*create_sweep(gain))).partition("<table>")[0]


def test_latex_has_booktabs_rules_readable_headings_and_the_best_in_bold():
    latex = format_latex(compare_runs(*create_sweep(0.1)))
    assert "\\toprule\nDistance & 5-way 1-shot \\\\\n\\midrule" in latex and "hline" not in latex
    assert latex.count("textbf") == 1 and r"\textbf{61.00}" in latex
    assert "Seeds: 3." in latex and "Difference from distance euclidean" in latex
    assert "pursy" not in latex and "model.distance" not in latex


def test_different_tasks_get_no_difference_and_no_winner():
    runs = create_run("a", [0, 1], x=1), create_run("b", [1, 1], x=2)
    for run, description in zip(runs, ("8 classes", "6 classes"), strict=True):
        run.scores["5way_1shot"].task = Task(description)
    comparisons = compare_runs(*runs)
    text = format_markdown(comparisons)
    assert "+50" not in text and "x=2 is not compared" in text and "6 classes, against 8 classes" in text
    assert (
        "textbf" not in format_latex(comparisons) and "none is the best" in comparisons[0].format_conclusion()
    )


def test_interval_is_over_episodes_if_the_seed_has_no_effect():
    comparisons = compare_runs(create_run("a", [0, 1], 0), create_run("b", [0, 1], 1))
    [row] = csv.DictReader(format_csv(comparisons).splitlines())
    assert (row["seeds"], row["5way_1shot.over"]) == ("2", "episodes")


def test_difference_is_paired_over_images():
    runs = (
        create_run("a", [0, 1, 0, 1], unit="images", x=1),
        create_run("b", [1, 1, 0, 1], unit="images", x=2),
    )
    assert "+25.00 ± 79.56 ≈ | images |" in format_markdown(compare_runs(*runs))


def test_different_test_images_are_marked_unpaired():
    runs = create_run("a", [0.2, 0.8]), create_run("b", [0.2, 0.8], image_hash="other")
    assert get_experiments_by_group(*runs) == {"test images=same": "a", "test images=other": "b"}
    assert "+0.00 ± 182.55 ≈†" in format_markdown(compare_runs(*runs))


def test_changed_input_is_named_by_its_parameter():
    runs = create_run("a", [0, 1]), create_run("b", [0, 1], image_hash="other")
    for seed, run in enumerate(runs):
        run.requested_params = {"data.split_seed": seed, "cub.archive": seed}
    assert get_experiments_by_group(*runs) == {"data.split_seed=0": "a", "data.split_seed=1": "b"}


def test_parameter_missing_from_the_first_run_gets_a_column():
    runs = create_run("a", [0, 1]), create_run("b", [0, 1], power=2)
    assert get_experiments_by_group(*runs) == {"power=-": "a", "power=2": "b"}


def test_code_that_only_added_a_parameter_shares_a_group():
    runs = (
        create_run("a", [0, 1]),
        *(create_run(name, [0, 1], code="b", power=power) for name, power in [("b", 2), ("c", 3)]),
    )
    assert get_experiments_by_group(*runs) == {"power=2": "a b", "power=3": "c"}


def test_code_version_splits_a_group_only_if_it_changed_the_scores_of_a_seed():
    original, reproduced = create_run("a", [0, 1]), create_run("b", [0, 1], code="b")
    next_seed, changed = create_run("c", [1, 1], 1, "b"), create_run("d", [0, 0], code="d")
    assert get_experiments_by_group(original, reproduced, next_seed) == {"model.method=m": "a b c"}
    assert "differ in code" not in format_markdown(compare_runs(original, reproduced, next_seed))
    assert "differ in code" in format_markdown(compare_runs(original, next_seed))
    assert get_experiments_by_group(original, reproduced, next_seed, changed) == {
        "code=a": "a b c",
        "code=d": "d",
    }


def test_irreproducible_seed_gets_its_own_row():
    runs = create_run("a", [0, 1]), create_run("b", [1, 1])
    assert get_experiments_by_group(*runs) == {"repeat=1": "a", "repeat=2": "b"}


def test_single_episode_has_no_interval():
    assert "50.00 ± ?" in format_markdown(compare_runs(create_run("a", [0.5])))


def test_user_text_is_escaped_in_every_format():
    comparisons = compare_runs(
        create_run("=1+1", [0, 1], x="<b>|_50% & $\\"), create_run("b", [1, 1], x="[a]")
    )
    latex, page = format_latex(comparisons), render_comparisons(comparisons)
    assert r"\<b>\|\_50% \& \$\\" in format_markdown(comparisons)
    assert r"\textless{}b\textgreater{}\textbar{}\_50\% \& \$\textbackslash{} &" in latex
    assert "\n{[}a] &" in latex and latex.isascii()
    assert next(csv.DictReader(format_csv(comparisons).splitlines()))["experiments"] == "'=1+1"
    assert "&lt;b&gt;" in page and "<b>|" not in page


def test_each_transductive_variant_has_its_own_table():
    baseline_run, tim_run = create_run("a", [0, 1], x=1), create_run("b", [1, 0], x=2)
    for variant, accuracy in (("transductive", 0.75), ("transductive_imbalanced", 0.25)):
        tim_run.scores[f"5way_1shot_{variant}"] = Scores(np.full((1, 2), accuracy), "episodes", variant)
    inductive, transductive, imbalanced, differences = compare_runs(baseline_run, tim_run)[0].build_tables()
    assert "transductive" not in str([inductive, differences]) and len(inductive.rows) == 3
    assert transductive.title.startswith("Test, transductive, accuracy") and "imbalanced" in imbalanced.title
    assert [row[:2] for row in transductive.rows] == [["x", "5-way 1-shot"], ["2", "75.00 ± 0.00"]]


def test_page_plots_accuracy_by_shot_only_for_several_shots():
    run = create_run("a", [0, 1])
    assert "Accuracy vs. shots" not in render_comparisons(compare_runs(run))
    run.scores["5way_5shot"] = run.scores["5way_1shot"]
    assert "Accuracy vs. shots" in render_comparisons(compare_runs(run))
