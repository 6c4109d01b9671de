"""Plots and thumbnails, as data URLs for self-contained HTML pages."""

import base64
import io
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image

from ..core.constants import CurvePoint
from ..data.episodes import Setting
from ..data.split import Split
from ..evaluation.results import Coverage

CURVE_LABELS = {"loss": "training loss", "val_accuracy": "validation accuracy"}
WIDTH_INCHES, HEIGHT_INCHES = 4.5, 3
MAX_MARKED_POINTS = 19  # longer curves have no markers
THUMBNAIL_SIZE = 96
JPEG_QUALITY = 85


def create_palette(count: int) -> list[str]:
    """Return `count` distinct hexadecimal colors."""
    if count <= colormaps["tab10"].N:
        return [to_hex(colormaps["tab10"](index)) for index in range(count)]
    return [to_hex(colormaps["turbo"](index / (count - 1))) for index in range(count)]


def plot_training_curves(runs: Sequence[tuple[dict[str, list[CurvePoint]], str]]) -> dict[str, str]:
    """Plot each run's (curves, color). Each metric has its own image, so that narrow screens stack them."""
    plots = {}
    for name, label in CURVE_LABELS.items():
        if lines := [(curves[name], color) for curves, color in runs if curves.get(name)]:
            figure, axes = _create_figure()
            for points, color in lines:
                episodes, values = ([point[key] for point in points] for key in ("episode", name))
                marker = "o" if len(points) <= MAX_MARKED_POINTS else None
                axes.plot(episodes, values, color=color, alpha=0.85, marker=marker)
            axes.set(xlabel="episode", ylabel=label)
            plots[label] = _encode_figure(figure)
    return plots


def plot_learning_curve(points: list[tuple[float, float]]) -> str:
    """Plot (examples per class, accuracy) pairs."""
    figure, axes = _create_figure()
    shots = [shot for shot, _ in points]
    axes.plot(shots, [100 * accuracy for _, accuracy in points], marker="o")
    axes.set(xlabel="examples per class", ylabel="accuracy %")
    _set_log_ticks(axes, shots)
    return _encode_figure(figure)


def plot_coverage_curve(coverage: Coverage) -> str:
    """Plot precision against coverage, and mark each target that has a supported threshold."""
    figure, axes = _create_figure()
    points = 100 * np.array([(point.coverage, point.precision) for point in coverage.curve])
    axes.plot(*points.T, marker="o" if len(points) <= MAX_MARKED_POINTS else None, label="observed")
    if supported := [(target.coverage, target.precision) for target in coverage.targets if target.coverage]:
        axes.plot(*100 * np.array(supported).T, "D", label="supported target")
        axes.legend(frameon=False)
    axes.set(xlabel="images accepted %", ylabel="accuracy on accepted images %", xlim=(0, 102))
    axes.set_ylim(min(points[:, 1].min(), 100 * coverage.targets[0].precision) - 2, 101)
    return _encode_figure(figure)


def plot_accuracy_by_shot(runs: list[dict[str, float]], run_colors: Sequence[str] = ()) -> str | None:
    """Plot one line for each run and each series of settings that differ only in their shot.

    Args:
        runs: Each run's accuracies, by setting name.
        run_colors: By default, color identifies the series, as the marker always does.

    Returns:
        None if there are fewer than 2 distinct shots.
    """
    series: dict[str, dict[int, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    shots = set()
    for run_index, accuracies in enumerate(runs):
        for name, accuracy in accuracies.items():
            if setting := Setting.parse(name):
                series[setting.format_title(include_shot=False)][run_index].append(
                    (setting.shot, 100 * accuracy)
                )
                shots.add(setting.shot)
    if len(shots) < 2:
        return None
    figure, axes = _create_figure(height=HEIGHT_INCHES + 0.1 * len(series))
    styles = zip(create_palette(len(series)), itertools.cycle("osD^vP*X"))
    for (title, lines), (series_color, marker) in zip(series.items(), styles, strict=True):
        for run_index, points in lines.items():
            color = run_colors[run_index] if run_colors else series_color
            axes.plot(*zip(*sorted(points), strict=True), marker=marker, color=color, alpha=0.85)
        axes.plot([], [], marker=marker, color="gray" if run_colors else series_color, label=title)
    axes.set(xlabel="shots", ylabel="test accuracy %")
    _set_log_ticks(axes, sorted(shots))
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize="small")
    return _encode_figure(figure)


def plot_episode_embeddings(points: np.ndarray, shot: int) -> str:
    """Plot the prototypes and queries of `points` [way, shot + query, 2]."""
    figure, axes = _create_figure(6, 3.6)
    for index, (class_points, color) in enumerate(zip(points, create_palette(len(points)), strict=True)):
        queries, prototype = class_points[shot:], class_points[:shot].mean(0)
        axes.scatter(queries[:, 0], queries[:, 1], s=16, color=color, alpha=0.6, label=f"class {index + 1}")
        axes.scatter(prototype[0], prototype[1], s=240, marker="*", color=color, edgecolor="black")
    axes.set(xticks=[], yticks=[])
    figure.legend(loc="outside right upper", frameon=False)
    return _encode_figure(figure)


def render_thumbnail(split: Split, item: int, size: int = THUMBNAIL_SIZE) -> str:
    """Render one item of `split`. A drawing is shown as dark ink on white."""
    pixels = split.load_pixels(np.array([item]))[0]
    image = Image.fromarray(255 - pixels[..., 0] if split.transform.kind == "drawings" else pixels)
    return encode_thumbnail(image, size)


def encode_thumbnail(image: Image.Image, size: int) -> str:
    """Shrink `image` in place to at most `size` pixels a side, and encode it. A small one stays lossless."""
    image_format = "jpeg" if max(image.size) > THUMBNAIL_SIZE else "png"
    image.thumbnail((size, size))
    image.save(buffer := io.BytesIO(), image_format, quality=JPEG_QUALITY)
    return _encode_data_url(buffer, image_format)


def _create_figure(width: float = WIDTH_INCHES, height: float = HEIGHT_INCHES) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.subplots()


def _set_log_ticks(axes: Axes, ticks: Sequence[float]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()


def _encode_figure(figure: Figure) -> str:
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return _encode_data_url(buffer, "png")


def _encode_data_url(buffer: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
