"""Each source of training options is a plain mapping, a layer. Later layers win."""

from collections.abc import Mapping
from typing import Any

from detr_yaml.options.commands import TrainOptions
from detr_yaml.options.parsing import Choice
from detr_yaml.utils.errors import UserError

Layer = dict[str, Any]
OPTION_FOR_ARGUMENT = {"lr": "lr0", "weight_decay": "weight_decay"}  # of an optimiser


def as_layer(values: Mapping[str, Any]) -> Layer:
    """Checked, and spelt in one way: `optimizer=[SGD, {lr: 0.1}]` becomes `optimizer=SGD lr0=0.1`."""
    options = TrainOptions.parse(values)
    layer = {name: value for name, value in options.values().items() if name in values}
    arguments = dict(options.optimizer.arguments)
    for argument, option in OPTION_FOR_ARGUMENT.items():
        if argument in arguments:
            if layer.get(option) is not None:
                raise UserError(f"{option} is given twice: as an option, and among the optimiser's arguments")
            layer |= as_layer({option: arguments.pop(argument)})
            layer["optimizer"] = Choice(options.optimizer.name, arguments).to_plain()
    return layer
