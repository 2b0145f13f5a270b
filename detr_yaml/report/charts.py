"""Curves and matrices. Class names are drawn by `pictures`, since matplotlib's own font has no Chinese."""

from pathlib import Path
from typing import Any

import numpy as np

from detr_yaml.data.images import cv2, write_image
from detr_yaml.report.pictures import BLACK, WHITE, class_colour, put_text, text_width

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


def save_history(path: Path, history: list[dict[str, float]]) -> None:
    columns = ["train/giou_loss", "train/cls_loss", "train/l1_loss", "lr/pg0"]
    columns += ["metrics/precision(B)", "metrics/recall(B)", "metrics/mAP50(B)", "metrics/mAP50-95(B)"]
    figure = new_figure(12, 5.5)
    for axes, column in zip(figure.subplots(2, 4).flat, columns):
        axes.plot(*zip(*((row["epoch"], row[column]) for row in history if column in row)), marker=".")
        axes.xaxis.get_major_locator().set_params(integer=True)
        style(axes, column, "epoch")
    figure.savefig(path)


def save_pr_curves(path: Path, curves: np.ndarray, box_counts: np.ndarray, names: list[str]) -> None:
    """`curves` is (classes, recalls). The legend names the classes with the most boxes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    present = np.flatnonzero(box_counts)
    named = sorted(present[np.argsort(-box_counts[present], kind="stable")[:_MOST_IN_LEGEND]].tolist())
    figure, recalls = new_figure(6, 5), np.linspace(0, 1, curves.shape[1])
    axes = figure.subplots()
    for label in named:
        axes.plot(recalls, curves[label], color=np.array(class_colour(label)[::-1]) / 255, linewidth=1.2)
    axes.plot(recalls, curves[present].mean(0), color="black", linewidth=2.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    style(axes, "Precision against recall at IoU 0.5", "recall", "precision")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    chart = cv2.cvtColor(np.asarray(canvas.buffer_rgba()), cv2.COLOR_RGBA2BGR)

    entries = [(f"all classes  {curves[present].mean():.3f}", BLACK)]
    entries += [(f"{names[label][:40]}  {curves[label].mean():.3f}", class_colour(label)) for label in named]
    legend = np.full((len(chart), max(text_width(text, 15) for text, _ in entries) + 55, 3), 255, np.uint8)
    for line, (text, colour) in enumerate(entries):
        cv2.line(legend, (8, 35 + 22 * line), (32, 35 + 22 * line), colour, 3)
        put_text(legend, text, 40, 40 + 22 * line, 15)
    write_image(path, np.hstack([chart, legend]))


def save_confusion(path: Path, matrix: np.ndarray, names: list[str]) -> None:
    """Counts, shaded by their share of the row. Classes that are neither true nor predicted are left out."""
    shown = np.flatnonzero(matrix.any(0) | matrix.any(1) | (np.arange(len(matrix)) == len(names)))
    labels, matrix = [[*names, "background"][index][:40] for index in shown], matrix[np.ix_(shown, shown)]
    cell = int(np.clip(900 // len(labels), 26, 90))
    size = min(cell // 2 - 2, 17)
    margin, side = max(text_width(label, size) for label in labels) + 50, cell * len(labels)

    def axis(title: str) -> np.ndarray:
        strip = np.full((side, margin, 3), 255, np.uint8)
        for place, label in enumerate(labels):
            put_text(strip, label, margin - 8 - text_width(label, size), place * cell + (cell + size) // 2 - 2, size)
        heading = np.full((30, side, 3), 255, np.uint8)
        put_text(heading, title, (side - text_width(title, 17)) // 2, 22, 17)
        strip[:, :30] = np.rot90(heading, 1 if title == "true" else -1)
        return strip

    shares = matrix / np.maximum(matrix.sum(1, keepdims=True), 1)
    shades = (250 - shares[..., None] * np.array([110, 180, 235])).astype(np.uint8)
    grid = np.ascontiguousarray(shades.repeat(cell, 0).repeat(cell, 1))
    for row, column in zip(*np.nonzero(matrix)):
        text = str(matrix[row, column])
        x, y = column * cell + (cell - text_width(text, size)) // 2, row * cell + (cell + size) // 2 - 2
        put_text(grid, text, int(x), int(y), size, WHITE if shares[row, column] > 0.5 else BLACK)
    corner = np.full((margin, margin, 3), 255, np.uint8)
    picture = np.vstack([np.hstack([axis("true"), grid]), np.hstack([corner, np.rot90(axis("predicted"))])])
    write_image(path, np.pad(picture, ((10, 0), (0, 10), (0, 0)), constant_values=255))
