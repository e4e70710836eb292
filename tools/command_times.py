"""How long whole commands take, start-up included, for tools/speed_table.py."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

from experiments import CLASSES

from sfod.data import open_dataset
from sfod.files import read_text

_NIGHT = "bdd100k_night_train"


def _linked_frames(folder: Path, count: int) -> str:
    """A new folder inside `folder`, with `count` links to the night frames."""
    frames, links = open_dataset(_NIGHT).frames(), folder / f"{count}_links"
    links.mkdir()
    for index, frame in zip(range(count), cycle(frames)):
        (links / f"{index}.jpg").symlink_to(Path(frame.file_name).absolute())
    return str(links)


def _commands(model: list[str], folder: Path) -> dict[str, list[str]]:
    """Each row's title, and its arguments but for `--output`."""
    thousand, many = (["--images", _linked_frames(folder, count)] for count in (1000, 100_000))
    one_step = ["adapt", *model, "--teacher", "none", "SOLVER.MAX_ITER", "1"]
    one_image = open_dataset(_NIGHT).frames()[0].file_name
    few = ["--images", f"{_NIGHT}[:20%]", "--teacher", "none"]
    adapt = ["adapt", *model, *few, "SOLVER.MAX_ITER", "40"]
    steps = ["adapt", *model, *few[:2], "--method", "mean_teacher", "SOLVER.MAX_ITER", "20"]
    return {
        "`check` on 1,000 labelled frames": ["check", "--dataset", _NIGHT],
        "`export` to ONNX": ["export", *model, "--format", "onnx"],
        "`predict` on one image": ["predict", *model, "--images", one_image],
        "`suggest`, 10 of a fifth of night's frames": ["suggest", *model, *few, "--count", "10"],
        "`adapt` on those, 40 steps": adapt,
        "The same in two processes": [*adapt, "--num-gpus", "2"],
        "`adapt --method mean_teacher`, 20 steps, unguarded": [*steps, "SFOD.GUARD", "False"],
        "`adapt` on 1,000 frames, one step": [*one_step, *thousand],
        "The same on 100,000 links to them": [*one_step, *many],
    }


def _run(arguments: list[str]) -> tuple[float, float]:
    """The command's seconds, and the peak memory of its largest process in GB."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "sfod", *arguments], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), arguments)
    return time.perf_counter() - start, 1024 * usage.ru_maxrss / 1e9


def command_table(config: Path, weights: Path, folder: Path) -> Iterator[str]:
    """The lines of a Markdown table. The stages' seconds are those in each run's log."""
    yield "| Command | Seconds | Labelling | Training | GB |"
    yield "|---" * 5 + "|"
    model = ["--config-file", str(config), "--weights", str(weights)]
    model += ["--classes", ",".join(CLASSES)]
    for index, (title, arguments) in enumerate(_commands(model, folder).items()):
        output = folder / f"command{index}"
        seconds, memory = _run([*arguments, "--output", str(output)])
        log = read_text(output / "log.txt") if (output / "log.txt").exists() else ""
        stages = dict(re.findall(r"INFO (\w+) took (\d+) s", log))
        labelling, training = stages.get("Labelling", ""), stages.get("Training", "")
        yield f"| {title} | {seconds:.0f} | {labelling} | {training} | {memory:.1f} |"
