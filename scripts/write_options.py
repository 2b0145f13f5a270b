"""Rewrite docs/options.md from the options' own definitions."""

from pathlib import Path

from detr_yaml.cli import COMMANDS, default_text

PAGE = Path(__file__).parents[1] / "docs" / "options.md"


def page():
    users = {}
    for name, command in COMMANDS.items():
        for field in command.options.described():
            line = f"| `{field.name}` | {default_text(field.default)} | {field.metadata['help']} |"
            users.setdefault(line, []).append(f"`{name}`")
    sections = {}
    for line, names in users.items():
        sections.setdefault(", ".join(names), []).append(line)
    lines = [
        "# Options",
        "",
        "Write `key=value` or `--key value`; a switch may be just `--key`. Lists are separated by commas.",
    ]
    lines += ["An option is used or refused, never ignored. A mistake exits with status 2 and one message."]
    for names, rows in sorted(sections.items(), key=lambda section: -section[0].count(",")):
        lines += ["", f"## {names}", "", "| Option | Default | Meaning |", "|---|---|---|", *rows]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
