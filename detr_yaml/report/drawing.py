"""A model as an SVG: a column for each stride, with the data flowing downwards and across."""

from dataclasses import dataclass
from html import escape
from typing import Any

from detr_yaml.report.text import shape_text
from detr_yaml.utils.sizes import sides

_WIDTH, _HEIGHT, _COLUMN, _LINE, _MARGIN, _TOP = 138, 36, 180, 52, 34, 92
_COLOURS = {
    "backbone": ("#dcebfb", "#3b76b5"),
    "head": ("#e0f3e3", "#3f8f54"),
    "plain": ("#f4f4f5", "#9a9aa2"),
    "last": ("#fde9d4", "#cc7a1f"),
}


@dataclass
class _Node:
    title: str
    detail: str
    kind: str
    stride: int | None
    sources: list[int]
    column: int = 0
    line: int = 0
    columns: int = 1

    @property
    def left(self) -> float:
        return _MARGIN + self.column * _COLUMN

    @property
    def top(self) -> float:
        return _TOP + self.line * _LINE

    @property
    def width(self) -> float:
        return _WIDTH + (self.columns - 1) * _COLUMN


def _nodes(rows: list[dict[str, Any]]) -> dict[int, _Node]:
    nodes = {}
    for row in rows:
        count = row["arguments"].get("n", row["arguments"].get("repeats", row["copies"]))
        title = row["module"].removeprefix("nn.") + (f" ×{count}" if isinstance(count, int) and count > 1 else "")
        kind = "last" if row is rows[-1] and row["stride"] is None else row["section"] if row["parameters"] else "plain"
        sources, shapes = row["from"], list(zip(row["shapes"], row["strides"]))[-row["span"] :]
        for number, (shape, stride) in enumerate(shapes, start=row["index"] + row["span"] - len(shapes)):
            detail = " and ".join(map(shape_text, row["shapes"] if kind == "last" else [shape])).replace("x", "×")
            nodes[number], sources = _Node(f"{number}  {title}", detail, kind, stride, sources), [number]
    return nodes


def _lay_out(nodes: dict[int, _Node], strides: list[int]) -> None:
    """A node stays on its source's line if it can be reached sideways, and otherwise takes the next free one."""
    taken: set[tuple[int, int]] = set()
    for node in nodes.values():
        sources = [nodes[source] for source in node.sources if source in nodes]
        if node.stride:
            node.column = strides.index(node.stride)
        elif sources:
            node.column = min(source.column for source in sources)
            node.columns = max(source.column for source in sources) - node.column + 1
        spanned = range(node.column, node.column + node.columns)
        node.line = max((s.line + (s.column in spanned or abs(s.column - node.column) > 1) for s in sources), default=0)
        if not node.stride:
            node.line = max((line + 1 for column, line in taken if column in spanned), default=0)
        while any((column, node.line) in taken for column in spanned):
            node.line += 1
        taken.update((column, node.line) for column in spanned)


def _edge(source: _Node, target: _Node, nodes: list[_Node]) -> str:
    centre, middle = source.left + _WIDTH / 2, _HEIGHT / 2
    y1, y2 = source.top + middle, target.top + middle
    if target.column <= source.column < target.column + target.columns:
        if not any(node.column == source.column and source.line < node.line < target.line for node in nodes):
            return f"M{centre},{source.top + _HEIGHT} V{target.top}"
        # Round the nodes in between; longer detours run further out, so that they do not hide each other.
        lane = source.left - min(8 + 2 * (target.line - source.line), 26)
        ending = f"V{target.top}" if source.column > target.column else f"V{y2 + 2} q0,6 6,6 H{target.left}"
        return f"M{source.left},{y1 + 8} H{lane + 6} q-6,0 -6,6 {ending}"
    rightwards = target.column > source.column
    x1, x2 = source.left + _WIDTH * rightwards, target.left + target.width * (not rightwards)
    bend = x1 + (1 if rightwards else -1) * (_COLUMN - _WIDTH) / 2
    if y1 == y2:
        return f"M{x1},{y1} H{x2}"
    y1 += 9  # clear of a level arrow on the same side
    return f"M{x1},{y1} C{bend},{y1} {bend},{y2} {x1 + 1.6 * (bend - x1)},{y2} H{x2}"


def draw_model(summary: dict[str, Any]) -> str:
    nodes = _nodes(summary["rows"])
    strides = sorted({node.stride for node in nodes.values() if node.stride}) or [1]
    _lay_out(nodes, strides)
    width = max(2 * _MARGIN + (len(strides) - 1) * _COLUMN + _WIDTH, 620)
    height = max(node.top for node in nodes.values()) + _HEIGHT + 26
    size = "×".join(map(str, sides(summary["imgsz"])))
    totals = f"{summary['parameters'] / 1e6:.1f} M parameters, {summary['gflops']:.1f} GFLOPs at {size}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Helvetica, Arial, sans-serif" text-anchor="middle" fill="#1c1c22">',
        '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="6" markerHeight="6" orient="auto">'
        '<path d="M0,0 L8,4 L0,8 z" fill="#55555e"/></marker>',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_MARGIN - 12}" y="30" font-size="14" text-anchor="start"><tspan font-weight="bold" font-size="17">'
        f'{escape(summary["model"])}</tspan><tspan dx="14" fill="#55555e">{totals}</tspan></text>',
    ]
    for column, stride in enumerate(strides):
        left = _MARGIN + column * _COLUMN
        parts.append(
            f'<rect x="{left - 12}" y="48" width="{_WIDTH + 24}" height="{height - 60}" rx="8" fill="#fafafb"/>'
        )
        parts.append(f'<text x="{left + _WIDTH / 2}" y="72" font-size="13" fill="#55555e">stride {stride}</text>')
    for node in nodes.values():
        for source in dict.fromkeys(filter(nodes.__contains__, node.sources)):
            path = _edge(nodes[source], node, list(nodes.values()))
            parts.append(f'<path d="{path}" fill="none" stroke="#55555e" stroke-width="1.2" marker-end="url(#tip)"/>')
    for node in nodes.values():
        (fill, stroke), centre = _COLOURS[node.kind], node.left + node.width / 2
        font = min(12.5, node.width / (0.58 * len(node.title)))
        parts += [
            f'<rect x="{node.left}" y="{node.top}" width="{node.width}" height="{_HEIGHT}" rx="6" '
            f'fill="{fill}" stroke="{stroke}"/>',
            f'<text x="{centre}" y="{node.top + 15}" font-size="{font:.1f}" font-weight="bold" '
            f'xml:space="preserve">{escape(node.title)}</text>',
            f'<text x="{centre}" y="{node.top + 29}" font-size="11" fill="#44444c">{node.detail}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
