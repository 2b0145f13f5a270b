"""RF-DETR's key names, and those of the DINOv2 from transformers that it is built on."""

import re

from detr_yaml.graph.model import TrainedOn
from detr_yaml.utils.classes import COCO_BY_ID
from detr_yaml.weights.stored import StoredRow, Tensors, Weights, pack_attention, renamed, under

_DINOV2_AS_TIMM = [
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.patch_embeddings\.projection\.", "patch_embed.proj."),
    (r"^embeddings\.", ""),
    (r"^encoder\.layer\.", "blocks."),
    (r"\.attention\.attention\.([qkv])\w+\.", r".attn.\1_proj."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.layer_scale(\d)\.lambda1$", r".ls\1.gamma"),
    (r"^layernorm\.", "norm."),
]
_DECODER = [
    (r"^transformer\.(decoder\.)?", ""),
    (r"^enc_output_norm\.0\.", "enc_output.1."),
    (r"^enc_out_class_embed\.0\.", "enc_score_head."),
    (r"^enc_out_bbox_embed\.0\.", "enc_bbox_head."),
    (r"^ref_point_head\.", "query_pos_head."),
    (r"^class_embed\.", "score_head."),
    (r"^bbox_embed\.", "bbox_head."),
    (r"^query_feat\.weight$", "query_content"),
    (r"^refpoint_embed\.weight$", "query_offsets"),
]
_AS_TRANSFORMERS_SAVES = [
    (r"^model\.backbone\.backbone\.", "backbone.0.encoder.encoder."),
    (r"\.attention\.([qkv])_proj\.", r".attention.attention.\1_."),
    (r"\.attention\.o_proj\.", ".attention.output.dense."),
    (r"^model\.backbone\.projector\.projector_layer\.", "backbone.0.projector.stages.0.0."),
    (r"^model\.backbone\.projector\.layer_norm\.", "backbone.0.projector.stages.0.1."),
    (r"\.bottlenecks\.", ".m."),
    (r"\.conv(\d)\.conv\.", r".cv\1.conv."),
    (r"\.conv(\d)\.norm\.", r".cv\1.bn."),
    (r"^model\.(decoder|enc_)", r"transformer.\1"),
    (r"\.self_attn_layer_norm\.", ".norm1."),
    (r"\.cross_attn_layer_norm\.", ".norm2."),
    (r"\.layer_norm\.", ".norm3."),
    (r"\.o_proj\.", ".out_proj."),
    (r"^(transformer\..*)\.mlp\.fc", r"\1.linear"),
    (r"\.decoder\.layernorm\.", ".decoder.norm."),
    (r"\.reference_point_embed\.", ".refpoint_embed."),
]


def dinov2_as_timm(tensors: Tensors) -> Tensors:
    tensors = renamed(pack_attention(renamed(tensors, _DINOV2_AS_TIMM)), [(r"\.in_proj_", ".qkv.")])
    return {key: value for key, value in tensors.items() if key != "mask_token"}


def read_rfdetr(origin: str, tensors: Tensors, names: list[str] | None) -> Weights:
    """The official files and the hub's are alike. Of their groups of queries, inference reads only the first."""
    if "model.reference_point_embed.weight" in tensors:
        tensors = pack_attention(renamed(tensors, _AS_TRANSFORMERS_SAVES))
    tensors = renamed(tensors, [(r"^model\.", "")])
    groups = len({match[1] for key in tensors if (match := re.match(r"transformer\.enc_output\.(\d+)\.", key))})
    is_elsewhere = re.compile(r"backbone\.|transformer\.enc_\w+\.[1-9]").match
    decoder = renamed({key: value for key, value in tensors.items() if not is_elsewhere(key)}, _DECODER)
    for key in ("query_content", "query_offsets"):
        decoder[key] = decoder[key][: len(decoder[key]) // groups]
    vit = renamed(dinov2_as_timm(under(tensors, "backbone.0.encoder.encoder.")), [("^", "m.")])
    neck = [under(tensors, f"backbone.0.projector.stages.0.{part}.") for part in (0, 1)]
    rows = [StoredRow(index, own, stride=16) for index, own in enumerate([vit, *neck])]
    rows.append(StoredRow(3, decoder, input_strides=[16]))
    nc = len(decoder["score_head.weight"])
    return Weights(origin, rows, nc, TrainedOn(names or (COCO_BY_ID if nc == len(COCO_BY_ID) else None)))
