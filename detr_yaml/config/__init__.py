"""Model files: from YAML text to a flat list of rows. Nothing here imports torch."""

from detr_yaml.config.lineage import find_config
from detr_yaml.config.rows import IMAGE, Row
from detr_yaml.config.spec import ModelSpec, load_spec, spec_from_dict

__all__ = ["IMAGE", "ModelSpec", "Row", "find_config", "load_spec", "spec_from_dict"]
