"""Mistakes that the user can mend, and the wording they share."""

import difflib
import importlib
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType


class UserError(Exception):
    """Bad input. The command prints the message alone and exits with status 2."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


# A URL as typed may hold spaces, so it runs to its closing quote, or else to the end of the line. As a path, it
# has lost a slash.
_SCHEME = r"\w+://|(?i:https?|rtsps?|rtmp):[/\\]"
_URL = re.compile(rf"""(?P<quote>['"])?\b(?P<scheme>{_SCHEME})(?P<rest>(?(quote).*(?=(?P=quote))|.*))""")
_HOST_AND_PATH = re.compile(r"(.*@)?([^/:@]+|\[[^]]+\])(:\d+)?/.*")


def without_secrets(text: str) -> str:
    """With the login and the query of any URL in it left out, as well as a password that cameras take in the path."""

    def cleaned(url: re.Match[str]) -> str:
        address, *query = re.split(r"\?(?=.)", url["rest"], maxsplit=1)
        if query and "@" in query[0] and not _HOST_AND_PATH.fullmatch(address):
            address = "***"  # either the ? is in a password, or the @ is in a query
        address = re.sub(r"(?i)((?:password|passwd|pass|pwd)=)[^&\s]*", r"\1***", address)
        return (url["quote"] or "") + url["scheme"] + address.rpartition("@")[2]

    return _URL.sub(cleaned, text)


@dataclass(frozen=True)
class Location:
    """A line of a user's file."""

    file: str
    line: int
    text: str = ""
    column: int = 0

    def error(self, message: str, *details: str, hint: str = "") -> UserError:
        lines = [f"{self.file}:{self.line}: {message}"]
        if self.text:
            lines.append(f"  {self.line} | {self.text.strip()[:160]}")
        lines += [f"  {detail}" for detail in details]
        if hint:
            lines.append(f"hint: {hint}")
        return UserError("\n".join(lines))


def nearest(word: object, known: Iterable[str], cutoff: float = 0.6) -> list[str]:
    """The known names most like `word`, whatever their case."""
    by_lower = {name.lower(): name for name in reversed(list(known))}
    return [by_lower[match] for match in difflib.get_close_matches(str(word).lower(), by_lower, 3, cutoff)]


def did_you_mean(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A clause to close a message about an unknown name; empty if nothing is near."""
    names = nearest(word, known, cutoff)
    return f"; did you mean {' or '.join(names)}?" if names else ""


def counted(number: int, thing: str, several: str = "") -> str:
    return f"{number:,} {thing if number == 1 else several or thing + 's'}"


def listing(items: Iterable[object], most: int = 20) -> str:
    """Indented lines, cut short where there are too many to read."""
    lines = [f"\n  {item}" for item in items]
    return "".join(lines[:most]) + (f"\n  and {len(lines) - most} more" if len(lines) > most else "")


def shell_command(*words: str) -> str:
    """A command to suggest, quoted for this system's shell."""
    return subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)


def first_line(error: BaseException) -> str:
    """Of the error at the root of a chain of them."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def import_extra(module: str, extra: str, purpose: str, package: str = "") -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = package or error.name
        raise UserError(
            f'{purpose} needs {name}: run `pip install {name}`, or `pip install ".[{extra}]"` in a clone'
        ) from None


def first_of(names: list[str], most: int = 20) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")
