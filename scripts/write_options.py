"""Rewrite docs/options.md from the options' own definitions."""

from pathlib import Path

from detr_yaml.cli import COMMANDS, default_text

PAGE = Path(__file__).parents[1] / "docs" / "options.md"


def rows_of(command):
    fields = command.options.described()
    return [f"| `{field.name}` | {default_text(field.default)} | {field.metadata['help']} |" for field in fields]


def page():
    lines = [
        "# Options",
        "",
        "Write `key=value` or `--key value`; a switch may be just `--key`. Lists are separated by commas.",
        "An option is used or refused, never ignored. A mistake exits with status 2 and one message.",
        "",
        ", ".join(f"[`{name}`](#{name})" for name in COMMANDS),
    ]
    for name, command in COMMANDS.items():
        rows, summary = rows_of(command), command.summary
        if name == "ablate":
            rows = [row for row in rows if row not in rows_of(COMMANDS["train"])]
            summary += " It takes the options of [`train`](#train), and these."
        usage = f"detr-yaml {name} {command.operands}".strip()
        lines += ["", f"## {name}", "", f"`{usage}`", "", summary]
        lines += ["", "| Option | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
