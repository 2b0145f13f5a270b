"""What a module that is written as rows runs as."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn


class Link(NamedTuple):
    """One call of a child. Values are numbered: the input is 0, and each link's output follows."""

    child: str
    copy: int | None  # within the child, if that is a stack
    sources: tuple[tuple[int, int | None], ...]  # each a value, and perhaps an item of it
    takes_list: bool
    call: Callable[[nn.Module, Any, dict[str, Any]], Any]

    @property
    def reads_only_the_input(self) -> bool:
        return self.sources == ((0, None),) and self.copy is None and not self.takes_list


class Composite(nn.Module):
    def __init__(
        self, kind: str, children: dict[str, nn.Module], links: list[Link], result: tuple[int, int | None]
    ) -> None:
        super().__init__()
        self._kind, self._links, self._result = kind, links, result
        for name, child in children.items():
            self.add_module(name, child)

    def _get_name(self) -> str:
        return self._kind

    def extra_repr(self) -> str:
        return str([link.sources for link in self._links])

    def simplest(self) -> nn.Module:
        """Its one child, if that is all that it has."""
        if len(self._links) != 1:
            return self
        (link,) = self._links
        return self.get_submodule(link.child) if link.reads_only_the_input else self

    def entry_names(self) -> list[str]:
        """The children that read its input, if all read it whole and alone."""
        readers = [link for link in self._links if any(value == 0 for value, _ in link.sources)]
        are_plain = all(link.reads_only_the_input for link in readers)
        return [link.child for link in readers] if are_plain and self._result[0] else []

    def forward(self, x: Any, padding_mask: Tensor | None = None) -> Any:
        values, context = [x], {"padding_mask": padding_mask}
        for link in self._links:
            child: Any = self._modules[link.child]
            inputs = [values[value] if item is None else values[value][item] for value, item in link.sources]
            module = child if link.copy is None else child[link.copy]
            values.append(link.call(module, inputs if link.takes_list else inputs[0], context))
        value, item = self._result
        return values[value] if item is None else values[value][item]
