"""From rows to a running network: resolve each name, bind its arguments, and build while tracing."""

from detr_yaml.graph.build import build
from detr_yaml.graph.model import Graph

__all__ = ["Graph", "build"]
