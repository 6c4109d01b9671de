"""Self-contained HTML pages: a project's report, an evaluation, and a comparison of experiments."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from ..core.config import flatten_dict
from ..core.constants import CurvePoint
from ..data.images.decoding import open_image
from ..data.labeled_images import LabeledImage
from ..data.split import Split
from ..evaluation.results import ClassResult, EpisodicResult, Result
from .comparison import Section
from .confusion import ConfusionMatrix
from .plots import (
    create_palette,
    encode_thumbnail,
    plot_accuracy_by_shot,
    plot_coverage_curve,
    plot_episode_embeddings,
    plot_learning_curve,
    plot_training_curves,
    render_thumbnail,
)
from .run_groups import format_params
from .tables import format_method, format_setting
from .text import (
    describe_protocol,
    format_accuracy,
    format_class_row,
    format_model_name,
    list_coverage_notes,
    list_coverage_rows,
    list_detection_notes,
    list_detection_rows,
    list_episodic_rows,
    list_group_notes,
    list_learning_curve_points,
)

# Published accuracies in percent. Relation networks are omitted: their protocol differs (docs/methods.md).
OMNIGLOT_PAPERS = {
    "prototypical": ("Snell et al. 2017", (98.8, 99.7, 96.0, 98.9)),
    "matching": ("Vinyals et al. 2016", (98.1, 98.9, 93.8, 98.5)),
    "siamese": ("as reported by Vinyals et al. 2016", (96.7, 98.4, 88.0, 96.5)),
}
OMNIGLOT_SETTINGS = ("5way_1shot", "5way_5shot", "20way_1shot", "20way_5shot")
MAX_EPISODE_CLASSES = 10


@dataclass
class Report:
    """The content of a project's report. Each `*_metadata` value is a stage's run.json."""

    result: Result
    train_split: Split
    test_split: Split
    training_metadata: dict[str, Any]
    evaluation_metadata: dict[str, Any]
    zero_shot_metadata: list[dict[str, Any]]
    curves: dict[str, list[CurvePoint]]
    changed_params: dict[str, Any]  # those that differ from the defaults, by dotted key


def render_report(report: Report, include_images: bool) -> str:
    """Render the report. Without `include_images`, it contains no user's image or file name."""
    if isinstance(report.result, ClassResult):
        page_name, context = "classes.html", _build_class_context(report, report.result, include_images)
    else:
        page_name, context = "episodes.html", _build_episodic_context(report, report.result)
    return _render_page(
        page_name,
        **context,
        report=report,
        result=report.result,
        params=report.training_metadata["params"],
        configuration=format_params(report.changed_params) or "default parameters",
        include_images=include_images,
        training_plots=plot_training_curves([(report.curves, create_palette(1)[0])]),
    )


def render_evaluation(
    data_name: str, results: Sequence[tuple[str, ClassResult]], images: Sequence[LabeledImage]
) -> str:
    """Render each model's result as a project's report does. The results' rows index `images`."""

    def render_image(row: int, size: int) -> str:
        return encode_thumbnail(open_image(images[row].image, size), size)

    labels = [image.label for image in images]
    sections = [_build_class_section(name, result, labels, render_image) for name, result in results]
    return _render_page("evaluation.html", data_name=data_name, sections=sections)


def render_comparisons(sections: Sequence[Section]) -> str:
    """Render each section's conclusion and tables, with the curves of its run groups overlaid."""
    return _render_page("comparison.html", sections=list(map(_build_section_context, sections)))


def _render_page(page_name: str, **context: object) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["percent"] = lambda fraction, decimals: f"{100 * fraction:.{decimals}f}"
    for function in (flatten_dict, format_class_row, format_method, format_setting):
        environment.globals[function.__name__] = function
    return environment.get_template(page_name).render(context)


def _build_class_context(report: Report, result: ClassResult, include_images: bool) -> dict[str, object]:
    splits, example_count = (report.train_split, report.test_split), len(report.train_split.images)

    def render_image(row: int, size: int) -> str:
        if row < example_count:
            return render_thumbnail(report.train_split, row, size)
        return render_thumbnail(report.test_split, row - example_count, size)

    labels = [
        split.class_names[label]
        for split in splits
        for label in split.get_labels(np.arange(len(split.images)))
    ]
    encoder = report.training_metadata["params"]["model.encoder"]
    section = _build_class_section(encoder, result, labels, render_image if include_images else None)
    return {"split": report.train_split, "section": section}


def _build_class_section(
    model_name: str,
    result: ClassResult,
    row_labels: Sequence[Hashable],
    render_image: Callable[[int, int], str] | None,
) -> dict[str, object]:
    """Return the argument of the macro in class_result.html. `render_image` takes a row and a size."""
    rows_by_label = defaultdict(list)
    for row, label in enumerate(row_labels):
        rows_by_label[label].append(row)
    points = list_learning_curve_points(result)
    section: dict[str, object] = {
        "model_name": format_model_name(model_name, result),
        "result": result,
        "accuracy": format_accuracy(result),
        "protocol": describe_protocol(result),
        "group_notes": list_group_notes(result),
        "matrix": ConfusionMatrix.from_result(result),
        "error_count": sum(confusion.image_count for confusion in result.confusions),
        "learning_curve_plot": plot_learning_curve(points) if len(points) > 1 else None,
        "rows_by_label": rows_by_label,
        "render_image": render_image and cache(render_image),
    }
    if result.detection:
        section["detection_notes"] = list_detection_notes(result.detection)
        section["detection_rows"] = list_detection_rows(result, result.detection)
    if result.coverage:
        section["coverage_notes"] = list_coverage_notes(result.coverage)
        section["coverage_rows"] = list_coverage_rows(result.coverage, result.group_count or 0)
        section["coverage_plot"] = plot_coverage_curve(result.coverage)
    return section


def _build_episodic_context(report: Report, result: EpisodicResult) -> dict[str, object]:
    split, episode, samples = report.test_split, result.errors.episode, result.samples.values()
    labels = split.get_labels(np.array(episode.items)[:MAX_EPISODE_CLASSES, 0])
    citation, published = _get_published_accuracies(
        split.title, report.training_metadata["params"]["model.method"]
    )
    return {
        "split": split,
        "episode": episode,
        "episode_class_names": list(map(split.format_class_name, labels)),
        "accuracy_rows": list_episodic_rows(result),
        "citation": citation,
        "published_accuracies": published,
        "has_class_variance": any(item.class_recalls is not None for item in samples),
        "sample_counts": dict.fromkeys(f"{len(item.accuracies):,} {item.unit}" for item in samples),
        "shot_plot": plot_accuracy_by_shot([{name: item.accuracy for name, item in result.metrics.items()}]),
        "embedding_plot": plot_episode_embeddings(
            np.array(episode.points)[:MAX_EPISODE_CLASSES], episode.shot
        ),
        "render_thumbnail": partial(render_thumbnail, split),
    }


def _get_published_accuracies(dataset_title: str, method: str) -> tuple[str, dict[str, float]]:
    """Return a citation and its accuracies by setting, if one used the same protocol."""
    if dataset_title.startswith("Omniglot, Lake's runs"):
        return "humans (Lake et al. 2015)", {"20way_1shot": 95.5}
    if dataset_title == "Omniglot" and method in OMNIGLOT_PAPERS:
        citation, accuracies = OMNIGLOT_PAPERS[method]
        return citation, dict(zip(OMNIGLOT_SETTINGS, accuracies, strict=True))
    return "", {}


def _build_section_context(section: Section) -> dict[str, object]:
    colors = create_palette(len(section.run_groups))
    legend = list(zip(section.run_groups, colors, strict=True))
    accuracies = [
        {name: float(scores.values.mean()) for name, scores in group.scores.items()}
        for group in section.run_groups
    ]
    curves = [(run.curves, color) for group, color in legend for run in group.runs_by_seed.values()]
    return {
        "title": section.title,
        "conclusion": section.format_conclusion(),
        "tables": section.build_tables(),
        "legend": legend,
        "shot_plot": plot_accuracy_by_shot(accuracies, colors),
        "training_plots": plot_training_curves(curves),
    }
