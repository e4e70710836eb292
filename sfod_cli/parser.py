"""The command line's grammar."""

import re
from argparse import Action, ArgumentParser, Namespace
from os.path import exists
from typing import Any


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


class _Once(Action):
    """Stores a value, and refuses a second one that would silently replace it."""

    given: Any = None

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, option: str | None = None
    ) -> None:
        if self.given not in (None, value):
            parser.error(f"{option} is given twice: as {self.given} and as {value}")
        self.given = value
        setattr(namespace, self.dest, value)


_CONFIG_KEY = re.compile(r"[A-Z][A-Z_]*(\.[\w.]+)?")


class _Paths(Action):
    """Collects paths up to the first config key, which starts `KEY VALUE` overrides."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option: str | None = None
    ) -> None:
        keys = (i for i, x in enumerate(values) if i and _CONFIG_KEY.fullmatch(x) and not exists(x))
        end = next(keys, len(values))
        namespace.images = [*(namespace.images or []), *values[:end]]
        namespace.after_images = [*getattr(namespace, "after_images", []), *values[end:]]


_OPTIONS: dict[str, dict[str, Any]] = {
    "--config-file": {"metavar": "FILE", "help": "the model's own detectron2 config, YAML or .py"},
    "--model": {
        "metavar": "NAME",
        "help": "in place of --config-file: a Hugging Face detector's name or folder, "
        "torchvision://NAME with --weights, or a name in detectron2's model zoo",
    },
    "--weights": {"metavar": "FILE", "help": "its trained weights, .pth, .pkl or .safetensors"},
    "--images": {
        "action": _Paths,
        "nargs": "+",
        "metavar": "PATH",
        "help": "images, videos, or folders of them at any depth; may be repeated",
    },
    "--format": {"choices": ["onnx", "torchscript"], "help": "of the exported file"},
    "--dataset": {
        "action": "append",
        "metavar": "NAME_OR_PATH",
        "help": "labelled images to score on; may be repeated",
    },
    "--teacher": {
        "action": "append",
        "metavar": "NAME",
        "help": "a Hugging Face detector or a JSON file of predictions that votes on the labels, "
        "or none; by default facebook/detr-resnet-50, which is downloaded",
    },
    "--labels": {
        "action": "append",
        "metavar": "PATH",
        "help": "a few labelled target images to train on; may be repeated",
    },
    "--count": {"type": int, "metavar": "N", "help": "how many images to suggest"},
    "--output": {"metavar": "DIR", "help": "where results go"},
    "--method": {"default": "default", "metavar": "NAME", "help": "a recipe; see `sfod list`"},
    "--classes": {"type": _names, "metavar": "A,B,...", "help": "the model's classes, in order"},
    "--resume": {"action": "store_true", "help": "continue the run in the output folder"},
    "--eval-only": {"action": "store_true", "help": "score without training"},
    "--predictions": {"metavar": "JSON", "help": "score this file of detections, not a model"},
    "--online": {"default": "", "metavar": "NAME", "help": "adapt while scoring, e.g. by tent"},
    "--reset-every": {"type": int, "default": 0, "metavar": "N", "help": "batches between resets"},
    "--no-draw": {"action": "store_false", "dest": "draw", "help": "write only the JSON"},
    "--seed": {"type": int, "default": 0, "help": "for the scenes and the training"},
    "--methods": {"type": _names, "metavar": "A,B,...", "help": "recipes; `source` adapts nothing"},
    "--seeds": {"type": int, "default": 3, "metavar": "N", "help": "runs of each method"},
    "--trials": {"type": int, "default": 1, "metavar": "N", "help": "learning rates to try"},
    "--checkpoints": {
        "type": int,
        "default": 4,
        "metavar": "N",
        "help": "to choose among in a run",
    },
    "--rules": {
        "type": _names,
        "default": ["last"],
        "metavar": "A,B,...",
        "help": "how models are chosen: last, validation, leave_one_out, oracle, label_free",
    },
    "--num-gpus": {"type": int, "default": 1, "metavar": "N", "help": "processes on this machine"},
    "--num-machines": {"type": int, "default": 1, "metavar": "N", "help": "machines in all"},
    "--machine-rank": {"type": int, "default": 0, "metavar": "N", "help": "this one, from 0"},
    "--dist-url": {"metavar": "tcp://HOST:PORT", "help": "machine 0, where there are several"},
}
_MODEL = "--model --config-file --weights"
_PROCESSES = "--num-gpus --num-machines --machine-rank --dist-url"

# command -> help, required options, other options
_COMMANDS = {
    "adapt": (
        "adapt a trained detector to unlabelled images",
        "--images --output",
        f"{_MODEL} --method --teacher --labels --classes --dataset --resume {_PROCESSES}",
    ),
    "evaluate": (
        "score a model on labelled images",
        "--dataset --output",
        f"{_MODEL} --classes --predictions --online --reset-every",
    ),
    "predict": (
        "write and draw a detector's boxes",
        "--images --output",
        f"{_MODEL} --classes --no-draw",
    ),
    "suggest": (
        "pick the images most worth labelling, with boxes to correct",
        "--images --count --output",
        f"{_MODEL} --classes --teacher",
    ),
    "export": (
        "write a detector as ONNX or TorchScript, checked against the PyTorch model",
        "--format --output",
        f"{_MODEL} --classes",
    ),
    "train": (
        "run the experiment in a config file",
        "--config-file",
        f"--eval-only --resume --classes {_PROCESSES}",
    ),
    "compare": (
        "run several methods and seeds on one benchmark",
        "--config-file --methods --output",
        f"--seeds --rules --trials --checkpoints --classes {_PROCESSES}",
    ),
    "demo": ("train and adapt a small detector on generated scenes", "", "--output --seed"),
    "check": (
        "try one adaptation step, and report a data set's counts and problems",
        "",
        "--dataset --classes --output",
    ),
    "list": ("list the methods, losses, views and data sets", "", ""),
}


def build_parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    """The top parser, and each command's."""
    parser = ArgumentParser(prog="sfod", description="Source-free domain adaptation for detectors.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (summary, required, others) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        for option in (*required.split(), *others.split()):
            settings: dict[str, Any] = {"action": _Once} | _OPTIONS[option]
            if name in ("train", "compare") and option == "--config-file":
                settings = settings | {"help": "the experiment, such as configs/sfod_foggy.yaml"}
            command.add_argument(option, required=option in required.split(), **settings)
        if name != "list":
            command.add_argument(
                "overrides", nargs="*", metavar="KEY VALUE", help="config overrides"
            )
    return parser, commands.choices
