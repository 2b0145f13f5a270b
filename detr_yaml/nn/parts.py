"""Modules that have had a part exchanged, or a new one put after it."""

import functools
from typing import Any

from torch import nn

INSERTED = "inserted"


def kind_of(module: nn.Module) -> str:
    """Its class's name, or the name that a model file has defined it under."""
    return module._get_name()


def follow(part: nn.Module, new: nn.Module) -> nn.Module:
    """Make `new` run on what `part` gives. The part keeps its attributes, and its weights keep their names."""
    if type(part) is nn.Sequential:
        part.add_module(f"{INSERTED}{len(part)}", new)
    elif INSERTED in part._modules:
        follow(part.get_submodule(INSERTED), new)
    else:
        kind: type = type(part)
        part.__class__ = _followed(kind)
        part.add_module(INSERTED, new)
    return part


@functools.cache
def _followed(kind: Any) -> type:
    @functools.wraps(kind.forward)  # callers read its signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.inserted(kind.forward(self, *args, **kwargs))

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def mark_edited(row: nn.Module, path: str) -> None:
    """The modules around a changed part, whose own `fuse()` may count on the old one."""
    names = path.split(".")
    for depth in range(len(names) + (INSERTED in row.get_submodule(path)._modules)):
        vars(row.get_submodule(".".join(names[:depth])))["has_edited_parts"] = True


def has_edited_parts(module: nn.Module) -> bool:
    return vars(module).get("has_edited_parts", False)
