"""The `detr-yaml` command. Heavy imports wait until a command runs, so that --help and mistakes are instant."""

import json
import os
import shutil
import signal
import sys
import textwrap
import time
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detr_yaml import __version__
from detr_yaml.options import commands as options
from detr_yaml.utils.errors import UserError, counted, did_you_mean, listing, without_secrets
from detr_yaml.utils.log import verbosity
from detr_yaml.utils.signals import Signalled, interrupting


@dataclass(frozen=True)
class Command:
    run: Callable[..., None]
    options: type[options.Options]
    operands: str
    summary: str


COMMANDS: dict[str, Command] = {}
_TASKS = ("detect", "segment", "classify", "pose", "obb")


def _command(kind: type[options.Options], operands: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(run: Callable[..., None]) -> Callable[..., None]:
        COMMANDS[run.__name__] = Command(run, kind, operands, run.__doc__ or "")
        return run

    return register


def _show(result: dict[str, Any], as_json: bool, as_text: Callable[[dict[str, Any]], str]) -> None:
    print(json.dumps(result, indent=2) if as_json else as_text(result))


@_command(options.InfoOptions, "MODEL...")
def info(chosen: options.InfoOptions, model: str, *others: str) -> None:
    """Show each row's arguments, shape, stride, parameters and FLOPs; or how several models differ."""
    from detr_yaml.experiments.info import contrast, describe
    from detr_yaml.report.text import contrast_text, model_text
    from detr_yaml.weights.source import ModelSource

    if others:
        return _show(contrast((model, *others), chosen), chosen.json, contrast_text)
    if chosen.yaml and (chosen.json or chosen.profile):
        raise UserError("--yaml prints the model file alone, so it cannot go with --json or --profile")
    graph, _ = ModelSource.open(model, chosen).build()
    return _show(
        describe(graph, chosen), chosen.json, (lambda _: graph.spec.to_yaml().rstrip()) if chosen.yaml else model_text
    )


@_command(options.ImportOptions, "")
def modules(chosen: options.ImportOptions) -> None:
    """List the modules that rows can use, with their arguments."""
    from detr_yaml.graph.catalogue import catalogue

    print(catalogue(chosen.imports))


@_command(options.CheckOptions, "")
def check(chosen: options.CheckOptions) -> None:
    """Describe a data set, and find what is wrong with it."""
    from detr_yaml.data.check import check
    from detr_yaml.report.text import dataset_text

    if chosen.model:
        from detr_yaml.evaluation.suspects import find_suspects

    report = check(chosen, find_suspects if chosen.model else None)
    _show(report, chosen.json, dataset_text)
    if report["faults"]:
        raise UserError("\n".join(report["faults"]))


@_command(options.TrainOptions, "MODEL")
def train(values: dict[str, str], model: str) -> None:
    """Train a model; with no data=, on a generated demo set."""
    started = time.time()
    from detr_yaml.training.request import merge_options
    from detr_yaml.training.train import train

    result = train(merge_options(model, values), started=started)
    if result.signal or not result.finished:  # so that `train && deploy` does not go on
        raise Signalled(result.signal or signal.SIGTERM)


@_command(options.ValOptions, "MODEL")
def val(chosen: options.ValOptions, model: str) -> None:
    """Score a model, or any tool's predictions.json, with COCO's metrics, and show what went wrong."""
    from detr_yaml.evaluation.val import validate_file
    from detr_yaml.report.text import metrics_text

    _show(validate_file(model, chosen), chosen.json, metrics_text)


@_command(options.PredictOptions, "MODEL")
def predict(chosen: options.PredictOptions, model: str) -> None:
    """Detect objects in images and video."""
    from detr_yaml.inference.predict import predict_and_report

    with interrupting():
        predict_and_report(model, chosen)


@_command(options.ExportOptions, "MODEL")
def export(chosen: options.ExportOptions, model: str) -> None:
    """Write ONNX, OpenVINO or torch.export, in fp32, fp16 or INT8, checked against PyTorch."""
    from detr_yaml.export.command import export
    from detr_yaml.weights.source import ModelSource

    print(export(ModelSource.open(model, chosen).build_for_inference(), Path(model).stem, chosen))


@_command(options.BenchmarkOptions, "MODEL")
def benchmark(chosen: options.BenchmarkOptions, model: str) -> None:
    """Measure latency, throughput, size and AP for each runtime, precision and decoder depth."""
    from detr_yaml.experiments.benchmark import benchmark
    from detr_yaml.report.text import benchmark_text
    from detr_yaml.weights.source import ModelSource

    source = ModelSource.open(model, chosen)
    # Speed does not depend on the weights, so they are fetched only for AP.
    graph = source.build_for_inference() if chosen.data else source.build()[0]
    _show(benchmark(graph, chosen), chosen.json, benchmark_text)


@_command(options.PruneOptions, "MODEL")
def prune(chosen: options.PruneOptions, model: str) -> None:
    """Narrow and shorten a trained model where it matters least, and write its model file and weights."""
    from detr_yaml.training.pruning.command import prune
    from detr_yaml.weights.source import ModelSource

    print(prune(ModelSource.open(model, chosen).build_for_inference(), model, chosen))


@_command(options.AblateOptions, "BASE VARIANT...")
def ablate(values: dict[str, str], *models: str) -> None:
    """Train a model and its variants over several seeds, and compare them."""
    from detr_yaml.experiments.ablate import ablate
    from detr_yaml.report.comparison import comparison_text

    result = ablate(models, values)
    _show(result, options.AblateOptions.parse(values).json, comparison_text)
    if result["failures"]:
        raise UserError(f"these runs did not finish; the same command tries them again:{listing(result['failures'])}")


@_command(options.CompareOptions, "RUN...")
def compare(chosen: options.CompareOptions, *runs: str) -> None:
    """Say whether training runs, or val folders, differ by more than their seeds do. The first is the baseline."""
    from detr_yaml.experiments.compare import compare
    from detr_yaml.report.comparison import comparison_text

    _show(compare(runs, chosen), chosen.json, comparison_text)


@_command(options.ExplainOptions, "MODEL...")
def explain(chosen: options.ExplainOptions, *models: str) -> None:
    """Draw heat maps or receptive fields of rows, and the decoder's sampling points."""
    from detr_yaml.experiments.explain import explain
    from detr_yaml.weights.source import ModelSource

    print(*explain([ModelSource.open(model, chosen).build_for_inference() for model in models], chosen), sep="\n")


@_command(options.DoctorOptions, "")
def doctor(chosen: options.DoctorOptions) -> None:
    """Check this machine's hardware and torch build, and print a report for a bug report."""
    from detr_yaml.experiments.doctor import doctor
    from detr_yaml.report.text import doctor_text

    report = doctor(chosen)
    _show(report, chosen.json, doctor_text)
    if report["problems"]:
        raise UserError(f"found {counted(len(report['problems']), 'problem')}")


def _is_option(word: str) -> bool:
    return word.startswith("--") or ("=" in word and word.partition("=")[0].replace("-", "_").isidentifier())


def _split_arguments(words: list[str], kind: type[options.Options]) -> tuple[list[str], dict[str, str]]:
    """Operands, and options written as key=value, --key value, --key=value or --switch."""
    takes_value = {
        field.name: bool not in (field.type, *typing.get_args(field.type)) or field.name == "pretrained"
        for field in kind.described()
    } | {"model": True}
    operands: list[str] = []
    values: dict[str, str] = {}
    queue = list(reversed(words))
    while queue:
        word = queue.pop()
        if not _is_option(word):
            if word.startswith(("=", "-")):
                raise UserError(f"cannot read {word!r}: write options as key=value, with no spaces, or as --key value")
            operands.append(word)
            continue
        key, equals, value = word.removeprefix("--").partition("=")
        key = key.replace("-", "_")
        if not equals:
            following = queue[-1] if queue and not _is_option(queue[-1]) else ""
            if takes_value.get(key) and not following:
                raise UserError(f"--{key} needs a value")
            value = queue.pop() if takes_value.get(key) or following.lower() in ("true", "false") else "true"
        if key == "model" and kind is not options.CheckOptions:  # for which it is optional
            operands.append(value)
        elif values.setdefault(key, value) != value:
            raise UserError(f"{key} is given twice: as {values[key]} and as {value}")
    return operands, values


def default_text(value: Any) -> str:
    return "" if value in (None, ()) else str(value).lower() if isinstance(value, bool) else str(value)


def _help(name: str | None) -> str:
    if name is None:
        lines = [
            "usage: detr-yaml COMMAND [MODEL] [key=value ...]",
            "",
            "Detection transformers described as YAML rows.",
            "",
        ]
        lines += [f"  {name:<10} {command.summary}" for name, command in COMMANDS.items()]
        lines += ["", "MODEL is a model file, a bundled one's name (cfg/rtdetr-r18.yaml) or a checkpoint."]
        return "\n".join([*lines, "`detr-yaml COMMAND --help` lists a command's options."])
    command, width = COMMANDS[name], max(shutil.get_terminal_size().columns, 60)
    lines = [f"usage: detr-yaml {name} {command.operands} [key=value ...]".replace("  ", " "), "", command.summary, ""]
    for field in command.options.described():
        start = f"  {field.name}={default_text(field.default)}".ljust(24)
        lines += textwrap.wrap(field.metadata["help"], width, initial_indent=start, subsequent_indent=" " * 24)
    return "\n".join(lines)


def _as_our_command(words: list[str]) -> list[str]:
    """`yolo` takes a task before its command, and either may be written as an option."""
    tasks = [word for index, word in enumerate(words) if word.startswith("task=") or (index == 0 and word in _TASKS)]
    if others := [task for task in tasks if task.removeprefix("task=") != "detect"]:
        raise UserError(f"{others[0]} is not supported: only boxes are detected")
    words = [word for index, word in enumerate(words) if word != "task=detect" and (index, word) != (0, "detect")]
    modes = [word for word in words if word.startswith("mode=")]
    commands = [mode.removeprefix("mode=") for mode in modes if words[0] != mode.removeprefix("mode=")]
    return commands + [word for word in words if word not in modes]


def _run(words: list[str]) -> None:
    words = _as_our_command(words)
    if words[:1] == ["--version"]:
        return print(f"detr-yaml {__version__}")
    if not words or words[0] in ("-h", "--help", "help"):
        return print(_help(None))
    name, *words = words
    if name not in COMMANDS:
        raise UserError(f"unknown command {name!r}{did_you_mean(name, COMMANDS) or '; choose ' + ', '.join(COMMANDS)}")
    if {"-h", "--help"} & set(words):
        return print(_help(name))
    command = COMMANDS[name]
    operands, values = _split_arguments(words, command.options)
    chosen, wanted = command.options.parse(values), command.operands.split()
    least = sum(not operand.startswith("[") for operand in wanted)
    if len(operands) < least:
        raise UserError(f"{name} needs {command.operands}; see `detr-yaml {name} --help`")
    if len(operands) > len(wanted) and "..." not in command.operands:
        stray, names = without_secrets(operands[len(wanted)]), [field.name for field in command.options.described()]
        meant = [f"{key}={stray}" for key in ("source", "data") if key in names and key not in values]
        if stray in names:
            meant = [f"--{stray}"]
        advice = f"did you mean {meant[0]}?" if meant else "options are written as key=value, and a glob needs quotes"
        raise UserError(f"unexpected {stray!r}; {advice}")
    with verbosity(getattr(chosen, "verbose", True)):
        # Training options are merged with those of files before they count, so they stay a mapping.
        return command.run(values if isinstance(chosen, options.TrainOptions) else chosen, *operands)


def main(arguments: list[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # a class name must not crash a console that cannot show it
            stream.reconfigure(errors="backslashreplace")
    try:
        _run(sys.argv[1:] if arguments is None else arguments)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UserError, OSError) as error:
        if os.environ.get("DETR_YAML_TRACEBACK"):
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except Signalled as stopped:
        return stopped.status
    except KeyboardInterrupt:
        return 130
    return 0
