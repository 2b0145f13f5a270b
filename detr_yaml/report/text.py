"""Results as terminal text."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from detr_yaml.options.parsing import options_text, plain_text
from detr_yaml.utils.errors import counted, listing
from detr_yaml.utils.sizes import sides, size_text

_HEADINGS = ("row", "from", "module", "output", "stride", "params", "GFLOPs")


def _width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def table(rows: Sequence[Sequence[Any]], align: str) -> str:
    """`align` has < or > for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]

    def padded(cell: str, width: int, side: str) -> str:
        return cell + " " * (width - _width(cell)) if side == "<" else " " * (width - _width(cell)) + cell

    return "\n".join("  ".join(map(padded, row, widths, align)).rstrip() for row in cells)


def as_csv_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    return f"'{text}" if text.startswith(tuple("=+-@\t\r")) else text


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape))


def arguments_text(arguments: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}".replace(", ", ",") for name, value in arguments.items())


def _row_lines(row: dict[str, Any], measured: Sequence[str] = ()) -> list[list[Any]]:
    """A line for each of a row's outputs."""
    sources = ",".join("image" if source < 0 else str(source) for source in row["from"])
    module = row["module"]
    if row["copies"] > 1:
        module = f"{row['copies']} x {module}"
    if row["name"]:
        module += f" ({row['name']})"
    flops = f"{row['gflops']:.2f}" + ("*" if row["uncounted"] else "")
    arguments = arguments_text(row["arguments"])
    if row["edits"]:
        arguments += f" [{' '.join(row['edits'])}]"
    if row["file"]:  # another parser may fill in what is left to its default here
        defaults = f"; defaults: {arguments_text(row['defaults'])}" if row["defaults"] else ""
        arguments = f"{arguments} (from {row['file']}{defaults})".lstrip()
    figures = [f"{row['parameters']:,}", flops, *(f"{row[key]:.2f}" for key in measured), arguments]
    lines = [
        ["", "", "", shape_text(shape), stride or "", *[""] * len(figures)]
        for shape, stride in zip(row["shapes"], row["strides"])
    ]
    lines[0] = [row["index"], sources, module, *lines[0][3:5], *figures]
    if row["span"] > 1:
        for line, number in zip(reversed(lines), reversed(range(row["index"], row["index"] + row["span"]))):
            line[0] = number
    return lines + [line for part in row.get("parts", []) for line in _part_lines(part, len(measured))]


def _part_lines(part: dict[str, Any], blanks: int) -> list[list[Any]]:
    figures = [shape_text(part["shape"]), "", f"{part['parameters']:,}", f"{part['gflops']:.2f}", *[""] * blanks]
    own = ["", "", f"  {part['name']}", *figures, f"{part['module']}, from {shape_text(part['input'])}"]
    slots = (f"  {part['name']}.{slot}" if part["name"] else f"  {slot}" for slot in part["slots"])
    lines = [["", "", slot, figures[0], *[""] * (3 + blanks), "takes any module from a map to a map"] for slot in slots]
    return [own, *lines] if part["name"] else lines


def model_text(summary: dict[str, Any]) -> str:
    measured = {"ms": "ms", "output_mb": "output MB", "saved_mb": "saved MB"} if "hardware" in summary else {}
    rows = [[*_HEADINGS, *measured.values(), "arguments"]]
    rows += [line for row in summary["rows"] for line in _row_lines(row, list(measured))]
    lines = [table(rows, "><<<>>>" + ">" * len(measured) + "<"), ""]
    lines += [
        f"* row {row['index']}: FLOPs leave out {', '.join(row['uncounted'])}, which the counter does not know"
        for row in summary["rows"]
        if row["uncounted"]
    ]
    size, parameters = shape_text(sides(summary["imgsz"])), summary["parameters"]
    lines.append(f"{summary['model']}: {parameters:,} parameters, {summary['gflops']:.1f} GFLOPs at {size}")
    if summary["train"]:
        lines.append("train: " + options_text(summary["train"]))
    if measured:
        time, saved = (sum(row[key] for row in summary["rows"]) for key in ("ms", "saved_mb"))
        lines.append(f"one image on {summary['hardware']}: {time:.1f} ms; {saved:.0f} MB saved for a backward pass")
    return "\n".join(lines)


def contrast_text(contrast: dict[str, Any]) -> str:
    first, *others = models = contrast["models"]
    sections = []
    for number, other in enumerate(others, start=1):
        rows = [
            [row["change"], *line] for row in contrast["rows"] if row["model"] == number for line in _row_lines(row)
        ]
        changes = table([["", *_HEADINGS, "arguments"], *rows], "<><<<>>><") if rows else "no row differs"
        sections.append(f"- {first['model']}, + {other['model']}\n{changes}")
    if contrast["train"]:
        options = [["train:", *(each["model"] for each in models)]]
        for name, values in contrast["train"].items():
            options.append([name, *("default" if value is None else plain_text(value) for value in values)])
        sections.append(table(options, "<" * len(options[0])))
    figures = {"parameters": ",", "gflops": ".2f", "latency_ms": ".1f"}
    totals = [["model", "imgsz", "parameters", "", "GFLOPs", "", "latency, ms", ""]]
    for each in models:
        totals.append([each["model"], size_text(each["imgsz"])])
        for key, form in figures.items():
            totals[-1] += [f"{each[key]:{form}}", "" if each is first else f"{each[key] / first[key] - 1:+.1%}"]
    method = f"latency is the median for one image on {contrast['hardware']}"
    return "\n\n".join([*sections, table(totals, "<>>>>>>>"), method])


def benchmark_text(result: dict[str, Any]) -> str:
    columns = {key: (key, "") for key in ("runtime", "device", "precision", "layers")}
    columns |= {"median_ms": ("median ms", ".1f"), "p95_ms": ("p95 ms", ".1f")}
    columns |= {"images_per_second": ("images/s", ".1f"), "size_mb": ("MB", ".1f")}
    if "map" in result["rows"][0]:
        columns |= {"map": ("AP", ".4f"), "map50": ("AP50", ".4f")}
    rows = [[title for title, _ in columns.values()]]
    rows += [[f"{row[key]:{form}}" for key, (_, form) in columns.items()] for row in result["rows"]]
    size = size_text(result["imgsz"])
    method = f"{result['model']} at {size} px: latency at batch 1, throughput at batch {result['batch']}"
    if result["image_size"]:
        method += f", for all tiles (tile={result['tile']}) of an image of {' x '.join(map(str, result['image_size']))}"
    elif result["tile"]:
        method += f", for one tile (tile={result['tile']}); data= times a whole image's"
    return f"{table(rows, '<<<' + '>' * 7)}\n\n{method}; saved to {result['folder']}"


def operating_point_text(conf: float, iou: float) -> str:
    return f"conf={conf:g}" + (f" iou={iou:g}, which drops duplicates" if iou < 1 else "")


def metrics_text(metrics: dict[str, Any]) -> str:
    def figure(value: float) -> str:
        return "-" if value < 0 else f"{value:.4f}"

    keys = ("map", "map50", "precision", "recall")
    rows: list[list[Any]] = [["class", "boxes", "AP", "AP50", "precision", "recall", "own conf"]]
    rows += [
        [entry["name"], entry["boxes"], *(figure(entry[key]) for key in keys), entry["conf"] or "-"]
        for entry in metrics["classes"]
    ]
    rows.append(
        ["all", sum(entry["boxes"] for entry in metrics["classes"]), *(figure(metrics[key]) for key in keys), ""]
    )
    sizes = {"s": "small", "m": "medium", "l": "large"}
    average = {"AP": "map", "AP50": "map50", "AP75": "map75"}
    average |= {f"AP{letter}": f"map_{size}" for letter, size in sizes.items()}
    average |= {"AR1": "ar1", "AR10": "ar10", f"AR{metrics['max_det']}": "ar"}
    average |= {f"AR{letter}": f"ar_{size}" for letter, size in sizes.items()}
    means = [list(average), [figure(metrics[key]) for key in average.values()]]
    errors = [["error", "AP50 lost", "count"]]
    errors += [[kind, figure(error["map50_lost"]), error["count"]] for kind, error in metrics["errors"].items()]
    size = f" at {size_text(metrics['imgsz'])} px" if metrics["imgsz"] else ""
    if metrics.get("tile"):
        size += f", in tiles of {metrics['tile']}"
    lines = [table(rows, "<>>>>>>"), "", table(means, ">" * 12), "", table(errors, "<>>"), ""]
    lines.append("{images} images ({split}){0}; up to {max_det} detections a class an image".format(size, **metrics))
    point = operating_point_text(metrics["conf"], metrics["iou"])
    peak = "peaks at" if metrics["conf"] == metrics["best_conf"] else "is"
    lines.append(f"precision, recall and counts are at IoU 0.5 and {point}, where F1 {peak} {metrics['f1']:.4f}")
    wanted = metrics["wanted_recall"]
    lines.append(f"a class's own conf is where its {f'recall reaches {wanted:g}' if wanted else 'F1 peaks'}")
    if stored := metrics.get("operating_point"):
        figures = "precision {precision:.4f}, recall {recall:.4f}, F1 {f1:.4f}".format(**stored)
        lines.append(f"`predict` works at {operating_point_text(stored['conf'], stored['iou'])}: {figures}")
    if "folder" in metrics:
        lines.append(f"saved to {metrics['folder']}")
    return "\n".join(lines)


def suspicion_text(suspect: dict[str, Any]) -> str:
    predicted = suspect["predicted"]["name"]
    if suspect["kind"] == "wrong class":
        return f"{suspect['labelled']['name']} may be {predicted}"
    return f"{suspect['kind'].removesuffix(' box')} {predicted}"


def dataset_text(report: dict[str, Any]) -> str:
    splits = report["splits"].values()
    rows: list[list[Any]] = [["", *report["splits"]]]
    rows += [[key, *(s[key] for s in splits)] for key in ("images", "backgrounds", "boxes")]
    rows += [[f"  {name}", *(s["classes"][name] for s in splits)] for name in report["names"]]
    sizes = {"small": "small (under 32 px)", "medium": "medium", "large": "large (96 px and up)"}
    rows += [[title, *(s["box_sizes"][key] for s in splits)] for key, title in sizes.items()]
    rest = {"median box side": "median_box_side", "crowd boxes": "crowd_boxes", "most boxes in an image": "most_boxes"}
    rows += [[title, *(s[key] or 0 for s in splits)] for title, key in rest.items()]
    repairs = dict.fromkeys(what for s in splits for what in s["repairs"])
    rows += [[what, *(s["repairs"].get(what, 0) for s in splits)] for what in repairs]
    rows.append(["unreadable images", *(len(s["unreadable"]) for s in splits)])
    classes = counted(len(report["names"]), "class", "classes")
    heading = "{data}: {format}, {images:,} images, {boxes:,} boxes, {0}".format(classes, **report)
    lines = [heading, "", table(rows, "<" + ">" * len(splits)), "", *report["notes"]]
    for shared in report["shared"]:
        pairs = listing((" = ".join(dict.fromkeys(pair)) for pair in shared["images"]), 5)
        lines.append(f"{len(shared['images'])} images are shared between {' and '.join(shared['splits'])}:{pairs}")
    for name, split in report["splits"].items():
        if blank := split["nearly_blank"]["images"]:
            among = f"{len(blank)} of the {split['nearly_blank']['looked_at']} {name} images that were looked at"
            lines.append(f"{among} come out nearly blank:{listing(blank, 5)}")
    if advice := report["advice"]:
        options = {key: value for key, value in advice.items() if key != "reasons" and value}
        options |= {"ch": report["channels"]} if report["channels"] != 3 else {}
        words = options_text(options)
        lines += ["", f"to train on it, try {words}:{listing(advice['reasons'])}", ""]
    if report["contact_sheet"]:
        lines.append(f"labelled images: {report['contact_sheet']}")
    lines.append(f"each image's counts and repairs: {report['images_table']}")
    if suspects := report.get("suspects"):
        found = [[f"{each['score']:.2f}", suspicion_text(each), each["image"]] for each in suspects[:20]]
        lines += ["", table([["score", "likely mistake", "image"], *found], "><<")]
        lines.append(f"the likeliest of {len(suspects)} are drawn in {report['suspects_sheet']}; --json has all")
    elif "suspects" in report:
        lines.append("the model finds no likely mistake")
    return "\n".join(lines)


def doctor_text(report: dict[str, Any]) -> str:
    checks = [["check", "error", "allowed", ""]]
    for check in report["checks"]:
        verdict = "ok" if check["passed"] else "FAILED"
        checks.append([check["name"], f"{check['error']:.1e}", f"{check['tolerance']:g}", verdict])
    work = {"training": "a step of 4 images at 320", "prediction": "one image at 640"}
    timings = [["RT-DETR-R18", "path", "ms", ""]]
    for timing in report["timings"]:
        task, used = f"{timing['task']}, {work[timing['task']]}", "used" if timing["chosen"] else ""
        timings.append([task, timing["path"], f"{timing['milliseconds']:.1f}", used])
    problems = f"problems:{listing(report['problems'])}" if report["problems"] else "no problems found"
    parts = [table(list(report["system"].items()), "<<"), table(checks, "<>><"), table(timings, "<<><"), problems]
    return "\n\n".join(parts)
