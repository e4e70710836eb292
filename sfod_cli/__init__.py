"""The `sfod` command's entry point.

It stands outside `sfod`, whose import loads PyTorch, so that help, `list` and a mistyped option
answer at once.
"""

import sys
from collections.abc import Sequence
from importlib.resources import files

from sfod_cli.parser import build_parsers


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. Returns the exit status: 1 for a problem named on stderr, 130 if stopped."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser, commands = build_parsers()
    if not argv or argv[0] not in commands:
        parser.parse_args(argv or ["--help"])
    options = vars(commands[argv[0]].parse_intermixed_args(argv[1:]))
    if overrides := options.pop("after_images", None):
        options["overrides"] = [*overrides, *options["overrides"]]
    # A config's own MODEL.WEIGHTS are usually those that its training started from.
    if (
        "weights" in options
        and options["config_file"]
        and not (options["weights"] or options["model"])
    ):
        commands[argv[0]].error("--config-file needs --weights")
    if argv[0] == "list":
        print((files(__name__) / "list.txt").read_text(encoding="utf-8"), end="")
        return 0

    from sfod.cli import execute

    return execute(argv[0], options)
