"""The `prune` command."""

import textwrap
from dataclasses import replace
from pathlib import Path

import torch

from detr_yaml.config import ModelSpec
from detr_yaml.data.depth import check_channels
from detr_yaml.graph import Graph, build
from detr_yaml.graph.model import copy_of
from detr_yaml.hardware.device import choose_hardware
from detr_yaml.hardware.memory import training_workspace
from detr_yaml.hardware.row_check import check_rows, prepare_checked
from detr_yaml.options.commands import AugmentOptions, PruneOptions, TrainingDataOptions
from detr_yaml.report.text import table
from detr_yaml.training.pruning.cuts import Cut, Cutter
from detr_yaml.training.pruning.sensitivity import Trials, fewest_cuts, flops_of
from detr_yaml.training.splits import load_data
from detr_yaml.training.warm_start.command import fit_edit, take
from detr_yaml.training.warm_start.descent import Allowance
from detr_yaml.training.warm_start.images import ImageSource
from detr_yaml.training.warm_start.plan import Edit
from detr_yaml.utils.errors import UserError, shell_command
from detr_yaml.utils.log import log
from detr_yaml.weights.checkpoint import checkpoint_of, save_checkpoint
from detr_yaml.weights.stored import weights_of
from detr_yaml.weights.transfer import load_weights

MODEL_FILE, WEIGHTS_FILE = "pruned.yaml", "pruned.pt"
_TRIAL_PIXELS = 2**20


def prune(graph: Graph, path: str, options: PruneOptions) -> Path:
    """Returns the model file, which names its weights. `path` is where `graph` was read from."""
    if not options.data:
        raise UserError("prune needs data=PATH: it measures the model on that set's training images")
    if graph.hand_edited:
        raise UserError("prune edits a model's rows, and this model's modules were changed by hand")
    hardware, data = (
        choose_hardware(options),
        load_data(TrainingDataOptions(data=options.data, skip_bad=options.skip_bad), graph.trained_on.held_out),
    )
    check_channels(data.train, graph.preprocessing.channels, data.channels)
    folder = options.output_folder("prune", [path, *graph.spec.files, str(options.pretrained)])
    folder.check([MODEL_FILE, WEIGHTS_FILE])
    batch = 4 if hardware.is_cpu else 16
    images = ImageSource(data.train.samples, graph, hardware, batch, AugmentOptions(), workers=hardware.spare_cores())

    with (
        hardware.active(),
        training_workspace(hardware.device, _TRIAL_PIXELS),
        torch.random.fork_rng([hardware.device] if hardware.is_cuda else []),
    ):
        torch.manual_seed(0)
        weights, original = replace(weights_of(copy_of(graph).cpu()), origin=path), copy_of(graph).cpu()
        whole = load_weights(original, [weights], same_rows=True, backbone_only=False)
        prepare_checked(original.eval().requires_grad_(False), hardware)

        def edit_of(spec: ModelSpec) -> Edit:
            edited = build(spec)
            edited.trained_on = graph.trained_on
            return Edit(edited, load_weights(edited, [weights], same_rows=True, backbone_only=False), original, whole)

        cutter, usefulness = Cutter(graph), images.usefulness(original)
        ranked = Trials(cutter, edit_of, original, images.sample(_TRIAL_PIXELS), usefulness, hardware).ranked_cuts()
        cuts = fewest_cuts(cutter, ranked, options.flops * flops_of(graph))
        edit = edit_of(cutter.apply(cuts))
        if (reached := flops_of(edit.edited) / flops_of(graph)) > options.flops:
            raise UserError(
                f"flops={options.flops} is out of reach: all cuts together leave {reached:.3f} of the FLOPs"
            )
        log.info(_cuts_text(graph, edit.edited, cuts))
        edit.edited.set_forms(check_rows(copy_of(edit.edited).train(), hardware))
        take(edit.edited, *fit_edit(edit, images, usefulness, Allowance()))

    pruned = edit.edited
    pruned.spec = replace(pruned.spec, name=f"{graph.spec.name}-pruned", pretrained=WEIGHTS_FILE, train={})
    save_checkpoint(checkpoint_of(pruned), folder.file(WEIGHTS_FILE))
    folder.file(MODEL_FILE).write_text(pruned.spec.to_yaml(), "utf-8")
    command = shell_command("detr-yaml", "train", str(folder.path / MODEL_FILE), f"data={options.data}")
    log.info(f"To win back the rest of its accuracy:\n  {command}")
    return folder.path / MODEL_FILE


def _cuts_text(graph: Graph, pruned: Graph, cuts: list[Cut]) -> str:
    lines = [["row", "module", "argument", "from", "to"]]
    for cut in cuts:
        row = graph.spec.rows[cut.position]
        lines.append([str(row.index), row.module, cut.argument, f"{cut.before:g}", f"{cut.after:g}"])
    before, after = (sum(parameter.numel() for parameter in each.parameters()) for each in (graph, pruned))
    flops = f"{flops_of(graph) / 1e9:.3g} to {flops_of(pruned) / 1e9:.3g} GFLOPs"
    return f"pruning from {flops}, and from {before:,} to {after:,} parameters\n" + textwrap.indent(
        table(lines, "><<>>"), "  "
    )
