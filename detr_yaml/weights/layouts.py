"""Other projects' key names. Each reader gives every way in which a file might be meant."""

import re
from typing import Any

import torch

from detr_yaml.graph.model import TrainedOn
from detr_yaml.utils.classes import COCO
from detr_yaml.weights.rfdetr_layout import dinov2_as_timm, read_rfdetr
from detr_yaml.weights.stored import StoredRow, Tensors, Weights, pack_attention, renamed, under


def read_layout(origin: str, tensors: Tensors, config: dict[str, Any]) -> list[Weights]:
    """`config` is the config.json beside a Hugging Face file, or empty."""
    labels = config.get("id2label")
    names = [str(labels[key]) for key in sorted(labels, key=int)] if labels else None
    if names and all(name.startswith("LABEL_") for name in names):
        names = None
    if "model.enc_score_head.weight" in tensors or "class_labels_classifier.weight" in tensors:
        tensors = renamed(tensors, _AS_TRANSFORMERS_SAVES)
    if "model.enc_score_head.weight" in tensors:
        rules = [*_HUB_DFINE, *_HUB_RTDETR] if "model.decoder.up" in tensors else _HUB_RTDETR
        return [_official(origin, renamed(pack_attention(tensors), rules), names)]
    if "class_labels_classifier.weight" in tensors:
        return [_hub_detr(origin, pack_attention(tensors), names)]
    if any(key.endswith(("refpoint_embed.weight", "reference_point_embed.weight")) for key in tensors):
        return [read_rfdetr(origin, tensors, names)]
    if "decoder.enc_score_head.weight" in tensors:
        return [_official(origin, tensors, names)]
    if "conv1.conv1_1.conv.weight" in tensors or "stem.stem1.conv.weight" in tensors:
        return [_official(origin, renamed(tensors, [("^", "backbone.")]), None)]
    if any(re.match(r"rows\.\d+\.", key) for key in tensors):
        return [_own_state_dict(origin, tensors)]
    if any(re.match(r"(model\.){1,2}\d+\.", key) for key in tensors):
        return _numbered_rows(origin, tensors)
    if "embeddings.patch_embeddings.projection.weight" in tensors and "encoder.layer.0.layer_scale1.lambda1" in tensors:
        tensors = dinov2_as_timm(tensors)
    return _classifier(origin, tensors, config.get("pretrained_cfg", {}))


class _OfficialRows:
    """The official modules, numbered as the rows of the bundled files, with their strides and what feeds them."""

    def __init__(self, tensors: Tensors) -> None:
        self.tensors, self.rows, self.number = tensors, list[StoredRow](), 0
        self._neck(self._hgnet() if "backbone.stem.stem1.conv.weight" in tensors else self._resnet())

    def _add(self, prefix: str, stride: int | None, *parents: int) -> int:
        if own := under(self.tensors, prefix):
            self.rows.append(StoredRow(self.number, own, stride=stride, parents=list(parents)))
        self.number += 1
        return self.number - 1

    def _count(self, prefix: str) -> int:
        return len({key.partition(".")[0] for key in under(self.tensors, prefix)})

    def _resnet(self) -> list[int]:
        """Returns each stage's last row."""
        stages = [self._add("backbone.conv1.conv1_1.", 2)]
        for part in (2, 3):
            stages.append(self._add(f"backbone.conv1.conv1_{part}.", 2, stages[-1]))
        self.number += 1  # the pool
        for stage in range(4):
            stages.append(self._add(f"backbone.res_layers.{stage}.", 4 << stage, stages[-1]))
        return stages

    def _hgnet(self) -> list[int]:
        last, stages = self._add("backbone.stem.", 4), []
        for stage in range(4):
            prefix = f"backbone.stages.{stage}."
            if stage:
                last = self._add(f"{prefix}downsample.", 4 << stage, last)
            for block in range(self._count(f"{prefix}blocks.")):
                last = self._add(f"{prefix}blocks.{block}.", 4 << stage, last)
            stages.append(last)
        return stages

    def _neck(self, stages: list[int]) -> None:
        levels = self._count("encoder.input_proj.")
        last = self._add(f"encoder.input_proj.{levels - 1}.", 32, stages[-1])
        last, laterals = self._add("encoder.encoder.0.layers.0.", 32, last), []
        for step in range(levels - 1):
            laterals.append(self._add(f"encoder.lateral_convs.{step}.", 32 >> step, last))
            self.number += 1  # the upsampling
            projected = self._add(f"encoder.input_proj.{levels - 2 - step}.", 16 >> step, stages[-2 - step])
            self.number += 1  # the concatenation
            last = self._add(f"encoder.fpn_blocks.{step}.", 16 >> step, laterals[-1], projected)
        outputs = [last]
        for step, lateral in enumerate(reversed(laterals)):
            stride = 32 >> (levels - 2 - step)
            reduced = self._add(f"encoder.downsample_convs.{step}.", stride, outputs[-1])
            self.number += 1
            outputs.append(self._add(f"encoder.pan_blocks.{step}.", stride, lateral, reduced))
        self._add("decoder.", None, *outputs)


_OFFICIAL_HGNET = [
    (r"^(backbone\.stages\..*)\.layers\.", r"\1.m."),
    (r"\.aggregation\.0\.", ".sc."),
    (r"\.aggregation\.1\.", ".ec."),
    (r"\.lab\.", ".act."),
]
_PROJECTIONS = [(r"(input_proj\.\d)\.0\.", r"\1.conv."), (r"(input_proj\.\d)\.(1|norm)\.", r"\1.bn.")]
_OFFICIAL_NECK = [
    *_PROJECTIONS,
    (r"^(encoder\..*)\.norm\.", r"\1.bn."),
    (r"(_blocks\.\d(?:\.cv\d\.0)?)\.conv(\d)\.", r"\1.cv\2."),
    (r"(downsample_convs\.\d)\.0\.", r"\1."),
    (r"\.bottlenecks\.", ".m."),
    (r"^(encoder\..*)\.self_attn\.", r"\1.ma."),
    (r"^(encoder\..*)\.linear(\d)\.", r"\1.fc\2."),
]
_DECODER = [
    *_PROJECTIONS,
    (r"^decoder\.layers\.", "layers."),
    (r"^enc_output\.proj\.", "enc_output.0."),
    (r"^enc_output\.norm\.", "enc_output.1."),
]
_DFINE_DECODER = [
    (r"^decoder\.(up|reg_scale)$", r"\1"),
    (r"^dec_bbox_head\.", "edge_head."),
    (r"^(decoder\.)?pre_bbox_head\.", "dec_bbox_head.0."),
    (r"^(?:decoder\.)?lqe_layers\.(\d)\.reg_conf\.", r"quality_head.\1."),
    (r"\.gateway\.gate\.", ".gate."),
    (r"\.gateway\.norm\.", ".norm2."),
]


def _class_count(decoder: Tensors) -> int | None:
    return len(decoder["enc_score_head.weight"]) if "enc_score_head.weight" in decoder else None


def _as_decoder(row: StoredRow) -> None:
    is_dfine = any("pre_bbox_head" in key for key in row.tensors)
    row.tensors = renamed(row.tensors, [*(_DFINE_DECODER if is_dfine else []), *_DECODER])
    levels = len(row.parents or {key.split(".")[1] for key in row.tensors if key.startswith("input_proj.")})
    # No layout records strides. Pyramids end at stride 32 far more often than anywhere else.
    row.input_strides = [32 >> level for level in reversed(range(levels))]


def _official(origin: str, tensors: Tensors, names: list[str] | None) -> Weights:
    rows = _OfficialRows(renamed(tensors, [*_OFFICIAL_HGNET, *_OFFICIAL_NECK])).rows
    if nc := _class_count(rows[-1].tensors):
        _as_decoder(rows[-1])
    return Weights(origin, rows, nc, TrainedOn(names or (COCO if nc == len(COCO) else None)))


_HUB_LAYERS = [
    (r"\.self_attn_layer_norm\.", ".norm1."),
    (r"\.encoder_attn_layer_norm\.", ".norm2."),
    (r"^(decoder\..*)\.final_layer_norm\.", r"\1.norm3."),
    (r"\.final_layer_norm\.", ".norm2."),
    (r"\.encoder_attn\.", ".cross_attn."),
    (r"^(decoder\..*)\.fc(\d)\.", r"\1.linear\2."),
]
# transformers 5 holds a model under other names than it saves.
_AS_TRANSFORMERS_SAVES: list[tuple[str, Any]] = [
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.(fc[12])\.", r".\1."),
    (r"\.mlp\.layers\.([01])\.", lambda match: f".fc{int(match[1]) + 1}."),
    (r"^model\.encoder\.aifi\.", "model.encoder.encoder."),
]
_HUB_RTDETR: list[tuple[str, Any]] = [
    (r"^model\.", ""),
    *_HUB_LAYERS,
    (r"\.convolution\.", ".conv."),
    (r"\.normalization\.", ".norm."),
    (r"^backbone\.model\.embedder\.embedder\.(\d)", lambda match: f"backbone.conv1.conv1_{int(match[1]) + 1}"),
    (r"^backbone\.model\.encoder\.stages\.(\d)\.layers\.", r"backbone.res_layers.\1.blocks."),
    (r"\.layer\.(\d)\.", lambda match: f".branch2{'abc'[int(match[1])]}."),
    (r"\.shortcut\.1\.", ".short.conv."),
    (r"\.shortcut\.", ".short."),
    (r"^(en|de)coder_input_proj\.", r"\1coder.input_proj."),
    (r"^(decoder\.)?class_embed\.", "decoder.dec_score_head."),
    (r"^(decoder\.)?bbox_embed\.", "decoder.dec_bbox_head."),
    (r"^(enc_|denoising_)", r"decoder.\1"),
]


_HUB_DFINE: list[tuple[str, Any]] = [
    (r"^model\.backbone\.model\.embedder\.", "backbone.stem."),
    (r"^model\.backbone\.model\.encoder\.", "backbone."),
    (r"^(backbone\..*)\.normalization\.", r"\1.bn."),
    (r"(_blocks\.\d)\.csp_rep1\.", r"\1.cv2.0."),
    (r"(_blocks\.\d)\.csp_rep2\.", r"\1.cv3.0."),
    (r"(_blocks\.\d)\.conv([23])\.", r"\1.cv\2.1."),
    (r"(downsample_convs\.\d)\.conv(\d)\.", r"\1.cv\2."),
    (r"\.mlp\.layers\.(\d)\.", lambda match: f".fc{int(match[1]) + 1}."),
]


def _hub_detr(origin: str, tensors: Tensors, names: list[str] | None) -> Weights:
    rules = [
        (r"^model\.", ""),
        *_HUB_LAYERS,
        (r"^(encoder\..*)\.self_attn\.", r"\1.ma."),
        (r"^backbone\.model\.", "backbone.conv_encoder.model."),
        (r"^decoder\.layernorm\.", "decoder.norm."),
        (r"^query_position_embeddings\.", "decoder.query_embed."),
        (r"^class_labels_classifier\.", "decoder.class_head."),
        (r"^bbox_predictor\.", "decoder.box_head."),
        (r"^(?:backbone\.)?position_embedding\.(row|column)_embeddings\.", r"position.\1s."),
    ]
    tensors = renamed(tensors, rules)
    rows = _resnet_rows(under(tensors, "backbone.conv_encoder.model."))
    for index, prefix in enumerate(["input_projection.", "position.", "encoder.", "decoder."], start=6):
        rows += [StoredRow(index, own)] if (own := under(tensors, prefix)) else []
    return Weights(origin, rows, len(tensors["decoder.class_head.weight"]) - 1, TrainedOn(names))


def _own_state_dict(origin: str, tensors: Tensors) -> Weights:
    """What `DETR.model.state_dict()` gives."""
    positions = sorted({int(match[1]) for key in tensors if (match := re.match(r"rows\.(\d+)\.", key))})
    rows = [StoredRow(position, under(tensors, f"rows.{position}.")) for position in positions]
    is_untrained = False
    for row in rows:
        # Batch norms that have never seen an image show that a row is new. A row with none goes with the one before.
        if variances := [tensor for key, tensor in row.tensors.items() if key.endswith("running_var")]:
            is_untrained = all(bool((variance == 1).all()) for variance in variances)
        if is_untrained:
            row.origins = dict.fromkeys(row.tensors, "new")
    softmax = rows[-1].tensors.get("class_head.weight")
    nc = _class_count(rows[-1].tensors) if softmax is None else len(softmax) - 1
    return Weights(origin, rows, nc, is_own_state_dict=True)


def _numbered_rows(origin: str, tensors: Tensors) -> list[Weights]:
    """An Ultralytics or fork model's state dict, whose batch norms were all run with an eps of 1e-3."""
    by_number: dict[int, Tensors] = {}
    for key, value in tensors.items():
        if match := re.fullmatch(r"(?:model\.){1,2}(\d+)\.(.*)", key):
            by_number.setdefault(int(match[1]), {})[match[2]] = value

    def reading(first_row_prefix: str) -> Weights:
        rows = [StoredRow(number, own) for number, own in sorted(by_number.items())]
        rows[0].tensors = renamed(rows[0].tensors, [("^", first_row_prefix)])
        if nc := _class_count(rows[-1].tensors):
            _as_decoder(rows[-1])
        for row in rows:
            norms = [key.removesuffix("running_var").rstrip(".") for key in row.tensors if key.endswith("running_var")]
            row.norm_eps = dict.fromkeys(norms, 1e-3)
        return Weights(origin, rows, nc, raw_input=True)

    return [reading(""), reading("m.")]  # the second for a timm model as the first row


def _classifier(origin: str, tensors: Tensors, settings: dict[str, Any]) -> list[Weights]:
    """A timm model's state dict: for a timm row, however timm wraps it, or for a backbone written out as rows."""
    statistics = {
        f"input_{key}": torch.tensor(settings[key]).view(-1, 1, 1) for key in ("mean", "std") if key in settings
    }
    wrappings = [[("^", "m.")], [("^", "m.model.")], [(r"^(\w+)\.(\d+)\.", r"\1_\2."), ("^", "m.")]]
    whole = [[StoredRow(0, renamed(tensors, rules) | statistics)] for rules in wrappings]
    return [Weights(origin, rows) for rows in (*whole, _resnet_rows(tensors), _dla_rows(tensors))]


def _resnet_rows(tensors: Tensors) -> list[StoredRow]:
    rules = [
        (r"^conv1\.", "layer0.0.conv."),
        (r"^bn1\.", "layer0.0.bn."),
        (r"\.(conv|bn)(\d)\.", r".cv\2.\1."),
        (r"\.downsample\.0\.", ".shortcut.0.conv."),
        (r"\.downsample\.1\.", ".shortcut.0.bn."),
        (r"^layer(\d)\.", r"\1.layer."),
    ]
    tensors = renamed(tensors, rules)
    return [StoredRow(stage + 1, own) for stage in range(5) if (own := under(tensors, f"{stage}."))]


def _dla_rows(tensors: Tensors) -> list[StoredRow]:
    rules: list[tuple[str, Any]] = [
        (r"(^base_layer|^level[01]|\.project)\.0\.", r"\1.conv."),
        (r"(^base_layer|^level[01]|\.project)\.1\.", r"\1.bn."),
        (r"\.root\.", ".root.mix."),
        (r"\.(conv|bn)(\d)\.", lambda match: f".convs.{int(match[2]) - 1}.{match[1]}."),
    ]
    tensors = renamed(tensors, rules)
    prefixes = ["base_layer.", *(f"level{level}." for level in range(6))]
    return [StoredRow(index, own) for index, prefix in enumerate(prefixes, start=1) if (own := under(tensors, prefix))]
