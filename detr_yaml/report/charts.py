"""Curves and matrices. Users' names are drawn by `lettering`: matplotlib lacks their scripts, and reads $ as maths."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.report.lettering import BLACK, WHITE, put_text, text_width
from detr_yaml.report.pictures import class_colour
from detr_yaml.utils.opencv import cv2, write_image
from detr_yaml.utils.sizes import size_text

MOST_CLASSES_IN_MATRIX = 200
_MOST_IN_LEGEND = 24


def new_figure(width: float, height: float) -> Any:
    """Made without pyplot, which would keep it alive and might look for a screen."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=120, layout="constrained")


def style(axes: Any, title: str = "", x: str = "", y: str = "") -> None:
    axes.set(title=title, xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def save_history(path: Path, history: list[dict[str, float]], losses: list[str]) -> None:
    columns = [*losses, "lr/pg0", *(f"metrics/{name}(B)" for name in ("precision", "recall", "mAP50", "mAP50-95"))]
    lines = math.ceil(len(columns) / 4)
    figure = new_figure(12, 2.75 * lines)
    for index, column in enumerate(columns, start=1):
        axes = figure.add_subplot(lines, 4, index)
        axes.plot(*zip(*((row["epoch"], row[column]) for row in history if column in row)), marker=".")
        axes.xaxis.get_major_locator().set_params(integer=True)
        style(axes, column.replace("$", r"\$"), "epoch")
    figure.savefig(path)


def _ink(index: int) -> np.ndarray:
    return np.array(class_colour(index)[::-1]) / 255 * 0.85


def _save_with_legend(path: Path, figure: Any, entries: list[tuple[str, Any]]) -> None:
    """`entries` are texts with matplotlib's RGB colours."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    chart = cv2.cvtColor(np.asarray(canvas.buffer_rgba()), cv2.COLOR_RGBA2BGR)
    chart = np.pad(chart, ((0, max(22 * len(entries) + 40 - len(chart), 0)), (0, 0), (0, 0)), constant_values=255)
    legend = np.full((len(chart), max(text_width(text, 16) for text, _ in entries) + 55, 3), 255, np.uint8)
    for line, (text, colour) in enumerate(entries):
        cv2.line(legend, (8, 35 + 22 * line), (32, 35 + 22 * line), [255 * float(part) for part in colour[::-1]], 3)
        put_text(legend, text, 40, 40 + 22 * line, 16)
    write_image(path, np.hstack([chart, legend]))


def _save_class_curves(
    path: Path, curves: np.ndarray, figures: np.ndarray, box_counts: np.ndarray, names: list[str], *words: str
) -> None:
    """`curves` is (classes, points from 0 to 1). The classes with the most boxes are drawn, each with its figure."""
    present = np.flatnonzero(box_counts)
    named = sorted(present[np.argsort(-box_counts[present], kind="stable")[:_MOST_IN_LEGEND]].tolist())
    figure, points = new_figure(6, 5), np.linspace(0, 1, curves.shape[1])
    axes = figure.subplots()
    for label in named:
        axes.plot(points, curves[label], color=_ink(label), linewidth=1.2)
    axes.plot(points, curves[present].mean(0), color="black", linewidth=2.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    style(axes, *words)
    entries = [(f"{names[label][:40]}  {figures[label]:.3f}", _ink(label)) for label in named]
    _save_with_legend(path, figure, [(f"all classes  {figures[present].mean():.3f}", BLACK), *entries])


def save_pr_curves(path: Path, curves: np.ndarray, box_counts: np.ndarray, names: list[str]) -> None:
    words = ("Precision against recall at IoU 0.5", "recall", "precision")
    _save_class_curves(path, curves, curves.mean(1), box_counts, names, *words)


def save_f1_curves(path: Path, curves: np.ndarray, box_counts: np.ndarray, names: list[str], best: float) -> None:
    words = (f"F1 at IoU 0.5; the mean peaks at {best}", "confidence", "F1")
    _save_class_curves(path, curves, curves[:, round(best * (curves.shape[1] - 1))], box_counts, names, *words)


def save_curves(path: Path, variants: list[dict[str, Any]]) -> None:
    """Every run's AP by epoch, coloured by its model."""
    figure = new_figure(5.5, 4.2)
    axes = figure.subplots()
    for index, variant in enumerate(variants):
        for curve in variant["curves"]:
            axes.plot(*np.array(curve).T, color=_ink(index), marker=".", linewidth=1.2, alpha=0.8)
    axes.xaxis.get_major_locator().set_params(integer=True)
    style(axes, "Each run", "epoch", "AP on val")
    entries = [(variant["name"], _ink(index)) for index, variant in enumerate(variants) if variant["curves"]]
    _save_with_legend(path, figure, entries)


def save_trade_off(path: Path, variants: list[dict[str, Any]]) -> None:
    """A model whose cost is not known is a level line."""
    cost = "latency_ms" if any(variant["latency_ms"] for variant in variants) else "gflops"
    figure, entries = new_figure(5.5, 4.2), []
    axes = figure.subplots()
    for index, variant in enumerate(variants):
        ap, ink = variant["map"], _ink(index)
        if variant[cost]:
            axes.errorbar(variant[cost], ap["mean"], ap["deviation"] or 0, color=ink, marker="o", capsize=4)
            axes.scatter([variant[cost]] * len(ap["values"]), ap["values"], 14, color=ink, marker="x", alpha=0.6)
        else:
            axes.axhline(ap["mean"], color=ink, linestyle="--")
        entries.append((variant["name"], ink))
    axes.margins(0.15)
    label = "milliseconds for one image" if cost == "latency_ms" else "GFLOPs"
    style(axes, "Mean, deviation and each seed", label, "AP")
    _save_with_legend(path, figure, entries)


def save_benchmark(path: Path, result: dict[str, Any]) -> None:
    """AP against latency if there is any AP, and otherwise the decoder's depth against it."""
    figure, height = new_figure(6.5, 4.5), "map" if "map" in result["rows"][0] else "layers"
    axes = figure.subplots()
    setups = list(dict.fromkeys((row["runtime"], row["precision"]) for row in result["rows"]))
    for index, setup in enumerate(setups):
        rows = [row for row in result["rows"] if (row["runtime"], row["precision"]) == setup]
        axes.plot([row["median_ms"] for row in rows], [row[height] for row in rows], color=_ink(index), marker="o")
        for row in rows if height == "map" else []:
            axes.annotate(row["layers"], (row["median_ms"], row["map"]), (4, -10), textcoords="offset points", size=8)
    axes.set_xlim(left=0)
    axes.yaxis.get_major_locator().set_params(integer=height == "layers")
    title, label = ("Numbers are decoder layers", "AP") if height == "map" else ("", "decoder layers")
    style(axes, title, f"median milliseconds for one image at {size_text(result['imgsz'])} px", label)
    _save_with_legend(path, figure, [(" ".join(setup), _ink(index)) for index, setup in enumerate(setups)])


def save_confusion(path: Path, matrix: np.ndarray, names: list[str], normalised: bool = False) -> None:
    """Counts or shares of the row, shaded by the share. Classes that are never true nor predicted are left out."""
    shown = np.flatnonzero(matrix.any(0) | matrix.any(1) | (np.arange(len(matrix)) == len(names)))
    labels, matrix = [[*names, "background"][index][:40] for index in shown], matrix[np.ix_(shown, shown)]
    cell = int(np.clip(900 // len(labels), 26, 90))
    size = min(cell // 2 - 2, 17)
    margin, side = max(text_width(label, size) for label in labels) + 50, cell * len(labels)

    def axis(title: str) -> np.ndarray:
        strip = np.full((side, margin, 3), 255, np.uint8)
        for position, label in enumerate(labels):
            put_text(strip, label, margin - 8 - text_width(label, size), position * cell + (cell + size) // 2 - 2, size)
        heading = np.full((30, side, 3), 255, np.uint8)
        put_text(heading, title, (side - text_width(title, 17)) // 2, 22, 17)
        strip[:, :30] = np.rot90(heading, 1 if title == "true" else -1)
        return strip

    fractions = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    shades = (250 - fractions[..., None] * np.array([110, 180, 235])).astype(np.uint8)
    grid = np.ascontiguousarray(shades.repeat(cell, 0).repeat(cell, 1))
    for row, column in zip(*np.nonzero(matrix)):
        text = f"{fractions[row, column]:.2f}".removeprefix("0") if normalised else str(matrix[row, column])
        x, y = column * cell + (cell - text_width(text, size)) // 2, row * cell + (cell + size) // 2 - 2
        put_text(grid, text, int(x), int(y), size, WHITE if fractions[row, column] > 0.5 else BLACK)
    corner = np.full((margin, margin, 3), 255, np.uint8)
    picture = np.vstack([np.hstack([axis("true"), grid]), np.hstack([corner, np.rot90(axis("predicted"))])])
    write_image(path, np.pad(picture, ((10, 0), (0, 10), (0, 0)), constant_values=255))
