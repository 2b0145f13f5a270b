"""Find weights by path or by hub name, and read them."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from detr_yaml.utils.errors import UserError, first_line, listing
from detr_yaml.weights.checkpoint import checkpoint_weights, is_checkpoint, load_file
from detr_yaml.weights.layouts import read_layout
from detr_yaml.weights.stored import Tensors, Weights, renamed

_FOLDER_FILES = ("model.safetensors", "pytorch_model.bin")


def unavailable(what: str, error: Exception) -> UserError:
    reason = first_line(error)
    return UserError(
        f"could not download the weights {what} ({reason})\n"
        "hint: give weights that you have with pretrained=PATH. With none, train rtdetr-nano, which needs no download "
        "and learns quickly; a larger model with pretrained=false needs a long run"
    )


def read_weights(source: str | Path) -> list[Weights]:
    """Every reading of a file, a Hugging Face folder or a hub name."""
    path = Path(source).expanduser()
    if not path.exists():
        is_file_name = path.suffix in (".pt", ".pth", ".bin", ".safetensors", ".ckpt")
        if is_file_name or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source)):
            raise UserError(
                f"no such weights: {source} is neither a file, a folder nor a hub name such as timm/resnet18.a1_in1k"
            )
        path = _download(str(source))
    elif path.is_dir():
        files = [path / name for name in _FOLDER_FILES if (path / name).is_file()]
        if not files:
            raise UserError(
                f"{path} is a folder with no {_FOLDER_FILES[0]}; name a file{listing(path.glob('**/*.pt'), 5)}"
            )
        path = files[0]

    content = _load_safetensors(path) if path.suffix == ".safetensors" else load_file(path)
    if is_checkpoint(content):
        return [checkpoint_weights(content, str(source))]
    config = path.with_name("config.json")
    settings = json.loads(config.read_bytes()) if path.name in _FOLDER_FILES and config.is_file() else {}
    return read_layout(str(source), _state_dict(content, path), settings)


def read_state_dict(content: Mapping[str, Any]) -> list[Weights]:
    """As `read_weights`, for tensors that are already in memory."""
    copies = {key: value.clone() for key, value in _state_dict(dict(content), "the given mapping").items()}
    return read_layout("the given state dict", copies, {})


def _download(repository: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(repository, "config.json")  # lands beside the weights
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # each HTTP client and cache state has its own exceptions
        raise unavailable(repository, error) from error


def _load_safetensors(path: Path) -> Tensors:
    from safetensors import SafetensorError
    from safetensors.torch import load_file as load

    try:
        return load(path)
    except SafetensorError as error:
        raise UserError(f"{path} is not a weights file, or is cut short ({error})") from None


def _state_dict(content: Any, path: Path | str) -> Tensors:
    """The tensors, out of whatever a trainer wrapped them in; averaged weights first."""
    for key in ("ema", "module", "model", "state_dict"):
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    tensors = (
        {str(k): v.detach().cpu() for k, v in content.items() if isinstance(v, Tensor)}
        if isinstance(content, dict)
        else {}
    )
    if not tensors:
        raise UserError(f"{path} holds no state dict")
    return renamed(tensors, [(r"^(module\.|_orig_mod\.)+", "")])
