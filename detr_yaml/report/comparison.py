"""A comparison of runs, as terminal text, CSV, Markdown, LaTeX, charts and one HTML page."""

import base64
import csv
import json
import re
from html import escape
from pathlib import Path
from typing import Any

from detr_yaml.report import charts
from detr_yaml.report.text import table

METRICS = {"map": "AP", "map50": "AP50", "map_small": "APs", "map_medium": "APm", "map_large": "APl"}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
_LATEX |= {letter: "\\" + letter for letter in "&%$#_{}"}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c22; max-width: 1280px; margin: 2rem auto; padding: 0 1rem }
div { overflow-x: auto } table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #ddd; text-align: left; white-space: nowrap }
th { border-bottom-color: #555 } img { max-width: 100%; width: 620px } p { color: #55555e; max-width: 60rem }
"""


def _spread(metric: dict[str, Any] | None) -> str:
    if metric is None:
        return "-"
    return f"{100 * metric['mean']:.1f}" + (
        "" if metric["deviation"] is None else f" ± {100 * metric['deviation']:.1f}"
    )


def _change(change: dict[str, Any] | None) -> str:
    if change is None:
        return ""
    interval = "" if change["low"] is None else f" [{100 * change['low']:+.1f}, {100 * change['high']:+.1f}]"
    return f"{100 * change['mean']:+.1f}{interval}"


def _results(comparison: dict[str, Any]) -> list[list[str]]:
    rows = [["model", "seeds", *METRICS.values(), "AP change", "params (M)", "GFLOPs", "ms", "verdict"]]
    for variant in comparison["variants"]:
        milliseconds = "-" if variant["latency_ms"] is None else f"{variant['latency_ms']:.1f}"
        costs = [f"{variant['parameters'] / 1e6:.2f}", f"{variant['gflops']:.2f}", milliseconds]
        scores = [_spread(variant[key]) for key in METRICS]
        rows.append(
            [
                variant["name"],
                str(len(variant["seeds"])),
                *scores,
                _change(variant["difference"]),
                *costs,
                variant["verdict"],
            ]
        )
    return rows


def _settings(comparison: dict[str, Any]) -> list[list[str]]:
    heading = ["setting", *(variant["name"] for variant in comparison["variants"])]
    return [heading, *([key, *map(str, values)] for key, values in comparison["settings"].items())]


def _method(comparison: dict[str, Any]) -> str:
    return (
        f"AP in points, as mean ± deviation over seeds; its change from the first model with a "
        f"{comparison['level']:.0%} Welch interval; ms for one image on {comparison['hardware']}."
    )


def comparison_text(comparison: dict[str, Any]) -> str:
    lines = [table(_results(comparison), "<" + ">" * 10 + "<"), "", _method(comparison)]
    if comparison["settings"]:
        lines += [
            "",
            "These settings differ too:",
            table(_settings(comparison), "<" * (len(comparison["variants"]) + 1)),
        ]
    return "\n".join([*lines, f"report: {Path(comparison['folder'], 'report.html')}"])


def write_comparison(folder: Path, comparison: dict[str, Any]) -> None:
    rows, variants = _results(comparison), comparison["variants"]
    pictures = [folder / "curves.png", folder / "latency.png"]
    charts.save_curves(pictures[0], variants)
    charts.save_trade_off(pictures[1], variants)
    texts = {"compare.md": _markdown(rows), "compare.tex": _latex(rows), "report.html": _page(comparison, pictures)}
    for name, text in (texts | {"compare.json": json.dumps(comparison, indent=2)}).items():
        (folder / name).write_text(text, encoding="utf-8")
    with (folder / "compare.csv").open("w", newline="", encoding="utf-8") as file:
        records = list(map(_record, variants))
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows(records)


def _record(variant: dict[str, Any]) -> dict[str, Any]:
    """Unrounded. A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    record = {"model": re.sub(r"^(?=[=+\-@\t\r])", "'", variant["name"]), "seeds": len(variant["seeds"])}
    record |= {f"{key}_{part}": (variant[key] or {}).get(part) for key in METRICS for part in ("mean", "deviation")}
    record |= {f"change_{part}": (variant["difference"] or {}).get(part) for part in ("mean", "low", "high")}
    return record | {key: variant[key] for key in ("parameters", "gflops", "latency_ms", "verdict")}


def _markdown(rows: list[list[str]]) -> str:
    heading, *body = ([re.sub(r"([\\|*_`<>&])", r"\\\1", cell).replace("](", "]\\(") for cell in row] for row in rows)
    rule = ["---", *["--:"] * (len(heading) - 2), "---"]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, rule, *body))


def _latex(rows: list[list[str]]) -> str:
    heading, *body = (" & ".join(cell.translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows)
    columns = "l" + "r" * (len(rows[0]) - 2) + "l"
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", heading, r"\hline", *body, r"\hline", "\\end{tabular}\n"]
    )


def _html_table(rows: list[list[str]]) -> str:
    lines = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in zip(["th"] + ["td"] * len(rows), rows)
    )
    return f"<div><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def _page(comparison: dict[str, Any], pictures: list[Path]) -> str:
    runs = [["model", "seed", "AP", "AP50"]]
    for variant in comparison["variants"]:
        scores = zip(variant["seeds"], variant["map"]["values"], variant["map50"]["values"])
        runs += [[variant["name"], str(seed), f"{100 * ap:.2f}", f"{100 * ap50:.2f}"] for seed, ap, ap50 in scores]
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
            "<h2>Settings that differ</h2>",
            _html_table(_settings(comparison)) if comparison["settings"] else "<p>None.</p>",
            "<h2>Runs</h2>",
            _html_table(runs),
            "</html>\n",
        ]
    )
