"""A deployed network's layers on oneDNN's own kernels, for bf16 on a CPU."""

from torch import nn

from detr_yaml.kernels import onednn
from detr_yaml.nn.conv import FusedConv

_POST_OPS = {nn.ReLU: "relu", nn.SiLU: "swish"}


def pack(network: nn.Module) -> None:
    """For a network whose weights are in bf16 and will not change again.

    The new `forward`s hold tensors and not their modules: a cycle would keep each validation's copy alive.
    """
    if not onednn.is_available():
        return
    for module in network.modules():
        if type(module) is nn.Linear:
            vars(module)["forward"] = onednn.packed_linear(module)
        elif type(module) is FusedConv and type(module.conv) is nn.Conv2d and module.conv.padding_mode == "zeros":
            post_op = _POST_OPS.get(type(module.act), "none")
            vars(module.conv)["forward"] = onednn.packed_convolution(module.conv, post_op)
            if post_op != "none":
                module.act = nn.Identity()
