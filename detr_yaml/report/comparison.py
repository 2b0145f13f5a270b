"""A comparison of runs, as terminal text, CSV, Markdown, LaTeX, charts and one HTML page."""

import base64
import csv
import json
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from detr_yaml.options.parsing import plain_text
from detr_yaml.report import charts
from detr_yaml.report.text import as_csv_text, table
from detr_yaml.utils.errors import UserError
from detr_yaml.utils.output_folder import OutputFolder

METRICS = {
    "precision": "P",
    "recall": "R",
    "map": "AP",
    "map50": "AP50",
    "map_small": "APs",
    "map_medium": "APm",
    "map_large": "APl",
}
_COSTS = {
    "params (M)": ("parameters", 1e6, 2),
    "GFLOPs": ("gflops", 1, 2),
    "ms": ("latency_ms", 1, 1),
    "FPS": ("fps", 1, 1),
}
_COLUMNS = ("seeds", *METRICS.values(), "AP change", "verdict", *_COSTS)
_TICK = "✓"
_MOST_CLASSES_SHOWN = 12  # in the terminal
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {_TICK: r"$\surd$"}  # \checkmark would need a package
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {letter: "\\" + letter for letter in "&%$#_{}"}
_STYLE = """
body { font: 14px/1.5 system-ui, sans-serif; color: #1c1c22; max-width: 1700px; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .4rem; border-bottom: 1px solid #ddd; text-align: left; font-size: 13px }
table { margin-bottom: 1rem } th { border-bottom-color: #555; vertical-align: bottom }
 img { max-width: 100%; width: 620px } p { color: #55555e; max-width: 60rem }
"""


def _spread(metric: dict[str, Any] | None, deviation: bool = True) -> str:
    if metric is None:
        return "-"
    spread = f" ± {metric['deviation']:.3f}" if deviation and metric["deviation"] is not None else ""
    return f"{metric['mean']:.3f}{spread}"


def _change(change: dict[str, Any] | None) -> str:
    if change is None:
        return ""
    interval = "" if change["low"] is None else f" [{change['low']:+.3f}, {change['high']:+.3f}]"
    return f"{change['mean']:+.3f}{interval}"


def _ideas(comparison: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(idea for variant in comparison["variants"] for idea in variant["ideas"] or []))


def _class_names(comparison: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for variant in comparison["variants"] for name in variant["classes"]))


def chosen_columns(asked: Sequence[str]) -> list[str]:
    """Their headings. Case does not matter."""
    known = {heading.lower(): heading for heading in _COLUMNS} | {"change": "AP change", "params": "params (M)"}
    if unknown := [name for name in asked if name.lower() not in known]:
        raise UserError(f"columns: there is no {unknown[0]!r}; choose from {', '.join(_COLUMNS)}")
    return [known[name.lower()] for name in asked] or list(_COLUMNS)


def _results(comparison: dict[str, Any]) -> list[list[str]]:
    ideas, columns = _ideas(comparison), comparison["columns"]
    rows = [["model", *ideas, *columns]]
    for variant in comparison["variants"]:
        ticks = [_TICK if idea in (variant["ideas"] or []) else "" for idea in ideas]
        cells = {title: _spread(variant[key], deviation=key in ("map", "map50")) for key, title in METRICS.items()}
        cells |= {
            "seeds": str(len(variant["seeds"])),
            "AP change": _change(variant["difference"]),
            "verdict": variant["verdict"],
        }
        for title, (key, unit, digits) in _COSTS.items():
            cells[title] = "-" if variant[key] is None else f"{variant[key] / unit:.{digits}f}"
        rows.append([variant["name"], *ticks, *(cells[title] for title in columns)])
    return rows


def _by_class(comparison: dict[str, Any]) -> list[list[list[str]]]:
    """A table of AP, and one of AP50."""
    names, variants = _class_names(comparison), comparison["variants"]
    return [
        [
            [f"{title} by class", *names],
            *([each["name"], *(_spread(each[key].get(name)) for name in names)] for each in variants),
        ]
        for key, title in (("classes", "AP"), ("classes50", "AP50"))
    ]


def _settings(comparison: dict[str, Any]) -> list[list[str]]:
    settings = comparison["settings"]
    rows = [["model", *settings]]
    for index, variant in enumerate(comparison["variants"]):
        rows.append([variant["name"], *(plain_text(values[index]) for values in settings.values())])
    return rows


def _method(comparison: dict[str, Any]) -> str:
    splits = " and ".join(dict.fromkeys(variant["split"] for variant in comparison["variants"]))
    tiles = (
        " of the usual size, with all its tiles," if any(each.get("tile") for each in comparison["variants"]) else ""
    )
    given = [each["name"] for each in comparison["variants"] if each["is_timed_elsewhere"]]
    exception = f", but for {' and '.join(given)}, whose figure was given" if given else ""
    return (
        f"Scored on {splits}, with each run's epoch chosen on val. Figures are means, ± the deviation over seeds. "
        f"P and R are at IoU 0.5 where F1 peaks. The change from the first model has a {comparison['level']:.0%} Welch "
        f"interval. ms and FPS are for one image{tiles} on {comparison['hardware']}{exception}."
    )


def _alignments(heading: list[str], left: str, right: str) -> list[str]:
    return [left if index == 0 or title == "verdict" else right for index, title in enumerate(heading)]


def comparison_text(comparison: dict[str, Any]) -> str:
    classes = [rows for rows in _by_class(comparison) if 2 < len(rows[0]) <= _MOST_CLASSES_SHOWN + 1]
    lines = [table(rows, "".join(_alignments(rows[0], "<", ">"))) + "\n" for rows in (_results(comparison), *classes)]
    lines.append(_method(comparison))
    if comparison["settings"]:
        settings = _settings(comparison)
        lines += ["", "These settings differ too:", table(settings, "<" * len(settings[0]))]
    return "\n".join([*lines, f"report: {Path(comparison['folder'], 'report.html')}"])


def write_comparison(folder: OutputFolder, comparison: dict[str, Any]) -> None:
    tables, variants = (_results(comparison), *_by_class(comparison)), comparison["variants"]
    pictures = [folder.file("latency.png")]
    charts.save_trade_off(pictures[0], variants)
    if any(variant["curves"] for variant in variants):
        pictures.insert(0, folder.file("curves.png"))
        charts.save_curves(pictures[0], variants)
    texts = {
        "compare.md": "\n".join(map(_markdown, tables)),
        "compare.tex": "\n".join(map(_latex, tables)),
        "compare.json": json.dumps(comparison, indent=2),
        "report.html": _page(comparison, pictures),
    }
    for name, text in texts.items():
        folder.file(name).write_text(text, encoding="utf-8")
    with folder.file("compare.csv").open("w", newline="", encoding="utf-8") as file:
        records = [_record(variant, comparison) for variant in variants]
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def _record(variant: dict[str, Any], comparison: dict[str, Any]) -> dict[str, Any]:
    """Unrounded."""
    record = {"model": as_csv_text(variant["name"]), "seeds": len(variant["seeds"])}
    record |= {f"{key}_{part}": (variant[key] or {}).get(part) for key in METRICS for part in ("mean", "deviation")}
    record |= {f"change_{part}": (variant["difference"] or {}).get(part) for part in ("mean", "low", "high")}
    record |= {key: variant[key] for key in ("parameters", "gflops", "latency_ms", "fps", "verdict", "split")}
    record |= {f"with {idea}": int(idea in (variant["ideas"] or [])) for idea in _ideas(comparison)}
    record |= {f"map of {name}": variant["classes"].get(name, {}).get("mean") for name in _class_names(comparison)}
    record |= {f"map50 of {name}": variant["classes50"].get(name, {}).get("mean") for name in _class_names(comparison)}
    return record


def _markdown(rows: list[list[str]]) -> str:
    heading, *body = ([re.sub(r"([\\|*_`<>&])", r"\\\1", cell).replace("](", "]\\(") for cell in row] for row in rows)
    rule = _alignments(heading, "---", "--:")
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *body))


def _latex(rows: list[list[str]]) -> str:
    heading, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows)
    columns = "".join(_alignments(rows[0], "l", "r"))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heading, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _html_table(rows: list[list[str]]) -> str:
    tags = ["th"] + ["td"] * len(rows)
    # Where the page is narrow, a cell breaks before a deviation or an interval, and not within one.
    cells = ([escape(cell).replace("± ", "±&nbsp;").replace(", ", ",&nbsp;") for cell in row] for row in rows)
    lines = ("".join(f"<{tag}>{cell}</{tag}>" for cell in row) for tag, row in zip(tags, cells))
    return f"<div><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def _page(comparison: dict[str, Any], pictures: list[Path]) -> str:
    runs = [["model", "seed", "AP", "AP50"]]
    for variant in comparison["variants"]:
        for seed, ap, ap50 in zip(variant["seeds"], variant["map"]["values"], variant["map50"]["values"]):
            runs.append([variant["name"], "-" if seed is None else str(seed), f"{ap:.4f}", f"{ap50:.4f}"])
    images = (
        f'<img alt="{path.stem}" src="data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}">'
        for path in pictures
    )
    return "\n".join(
        [
            f'<!doctype html><html lang="en"><meta charset="utf-8"><title>Comparison</title><style>{_STYLE}</style>',
            f"<h1>{escape(comparison['variants'][0]['name'])} and its variants</h1>",
            _html_table(_results(comparison)),
            f"<p>{escape(_method(comparison))} A variant is better or worse only if its interval leaves out zero.</p>",
            *images,
            "<h2>Classes</h2>",
            *map(_html_table, _by_class(comparison)),
            "<h2>Settings that differ</h2>",
            _html_table(_settings(comparison)) if comparison["settings"] else "<p>None.</p>",
            "<h2>Runs</h2>",
            _html_table(runs),
            "</html>\n",
        ]
    )
