"""Results as terminal text."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from detr_yaml.errors import listing


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def table(rows: Sequence[Sequence[Any]], align: str) -> str:
    """`align` has < or > for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]

    def padded(cell: str, width: int, side: str) -> str:
        return cell + " " * (width - _width(cell)) if side == "<" else " " * (width - _width(cell)) + cell

    return "\n".join("  ".join(map(padded, row, widths, align)).rstrip() for row in cells)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def arguments_text(arguments: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}".replace(", ", ",") for name, value in arguments.items())


def model_text(summary: dict[str, Any]) -> str:
    rows: list[list[Any]] = [["row", "from", "module", "output", "stride", "params", "GFLOPs", "arguments"]]
    for row in summary["rows"]:
        sources = ",".join("image" if source < 0 else str(source) for source in row["from"])
        module = f"{row['copies']} x " * (row["copies"] > 1) + row["module"] + f" ({row['name']})" * bool(row["name"])
        flops = f"{row['gflops']:.2f}" + "*" * bool(row["uncounted"])
        last = row["index"] + row["span"] - 1
        for place, (shape, stride) in enumerate(zip(row["shapes"], row["strides"])):
            number = last - len(row["shapes"]) + 1 + place if row["span"] > 1 else "" if place else row["index"]
            known = (
                [sources, module, f"{row['parameters']:,}", flops, arguments_text(row["arguments"])]
                if not place
                else [""] * 5
            )
            rows.append([number, *known[:2], shape_text(shape), stride or "", *known[2:]])
    lines = [table(rows, "><<<>>><"), ""]
    lines += [
        f"* row {row['index']}: FLOPs leave out {', '.join(row['uncounted'])}, which the counter does not know"
        for row in summary["rows"]
        if row["uncounted"]
    ]
    size = summary["imgsz"]
    lines.append(
        f"{summary['model']}: {summary['parameters']:,} parameters, {summary['gflops']:.1f} GFLOPs at {size}x{size}"
    )
    return "\n".join(lines)


def metrics_text(metrics: dict[str, Any]) -> str:
    def figure(value: float) -> str:
        return "-" if value < 0 else f"{value:.4f}"

    keys = ("map", "map50", "precision", "recall")
    rows: list[list[Any]] = [["class", "boxes", "AP", "AP50", "precision", "recall"]]
    rows += [[entry["name"], entry["boxes"], *(figure(entry[key]) for key in keys)] for entry in metrics["classes"]]
    rows.append(["all", sum(entry["boxes"] for entry in metrics["classes"]), *(figure(metrics[key]) for key in keys)])
    average = {
        "AP": "map",
        "AP50": "map50",
        "AP75": "map75",
        "APs": "map_small",
        "APm": "map_medium",
        "APl": "map_large",
    }
    average |= {
        "AR1": "ar1",
        "AR10": "ar10",
        f"AR{metrics['max_det']}": "ar",
        "ARs": "ar_small",
        "ARm": "ar_medium",
        "ARl": "ar_large",
    }
    lines = [
        table(rows, "<>>>>>"),
        "",
        table([list(average), [figure(metrics[key]) for key in average.values()]], ">" * 12),
        "",
    ]
    lines.append(
        f"{metrics['images']} {metrics['split']} images at {metrics['imgsz']} px; at most {metrics['max_det']} detections of a class in an image"
    )
    lines.append(
        f"precision and recall are at IoU 0.5 and conf={metrics['best_conf']}, where F1 is highest ({metrics['f1']:.4f})"
    )
    return "\n".join(lines + [f"saved to {metrics.get('folder')}"] * ("folder" in metrics))


def dataset_text(report: dict[str, Any]) -> str:
    splits = report["splits"].values()
    counts = {"images": "images", "backgrounds": "backgrounds", "boxes": "boxes"}
    rows: list[list[Any]] = [
        ["", *report["splits"]],
        *([title, *(s[key] for s in splits)] for title, key in counts.items()),
    ]
    rows += [[f"  {name}", *(s["classes"][name] for s in splits)] for name in report["names"]]
    sizes = {"small": "small (under 32 px)", "medium": "medium", "large": "large (96 px and up)"}
    rows += [[title, *(s["box_sizes"][key] for s in splits)] for key, title in sizes.items()]
    rest = {"median box side": "median_box_side", "crowd boxes": "crowd_boxes", "most boxes in an image": "most_boxes"}
    rows += [[title, *(s[key] or 0 for s in splits)] for title, key in rest.items()]
    rows += [
        [what, *(s["repairs"].get(what, 0) for s in splits)]
        for what in dict.fromkeys(w for s in splits for w in s["repairs"])
    ]
    rows.append(["unreadable images", *(len(s["unreadable"]) for s in splits)])
    heading = f"{report['data']}: {report['format']}, {report['images']:,} images, {report['boxes']:,} boxes, {len(report['names'])} classes"
    lines = [heading, "", table(rows, "<" + ">" * len(splits)), "", *report["notes"]]
    for shared in report["shared"]:
        pairs = listing((" = ".join(dict.fromkeys(pair)) for pair in shared["images"]), 5)
        lines.append(f"{len(shared['images'])} images are shared between {' and '.join(shared['splits'])}:{pairs}")
    return "\n".join(lines + [f"labelled images: {report['contact_sheet']}"] * bool(report["contact_sheet"]))
