#!/usr/bin/env python
"""Time the jobs of tools/benchmark.py and whole commands, and rewrite docs/results.md's tables.

    tools/speed_table.py BENCHMARK [KEY VALUE ...]

BENCHMARK is the folder with `data/` and `models/`. The settings apply to the jobs. Run nothing else
meanwhile.
"""

import os
import re
import sys
from fractions import Fraction
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from benchmark import Job, compare
from command_times import command_table
from experiments import CLASSES, model_files
from PIL import Image

from sfod.config import adaptation_config
from sfod.data import open_dataset
from sfod.data.video import writing_video
from sfod.files import read_text, write_text
from sfod.modeling.fast.precision import precision

PAGE = Path(__file__).parents[1] / "docs/results.md"
TABLE = re.compile(r"(?s)(?<=<!-- speed -->\n).*?(?=\n<!-- end -->)")
DATA = "bdd100k_daytime_val[:15%]"
SIZES = ((640, 360), (1920, 1080))
FRAMES = 40


def write_footage(folder: Path, size: tuple[int, int]) -> dict[str, Path]:
    """The same frames at one size, as "stills" and as "video"."""
    footage = {"stills": folder / f"{size[0]}", "video": folder / f"{size[0]}.mp4"}
    footage["stills"].mkdir()
    with writing_video(footage["video"], Fraction(10)) as append:
        for index, frame in enumerate(open_dataset(DATA).frames()[:FRAMES]):
            picture = Image.open(frame.file_name).convert("RGB").resize(size)
            picture.save(footage["stills"] / f"{index}.jpg", quality=90)
            append(np.asarray(picture))
    return footage


def describe_machine(config: Path, overrides: list[str]) -> str:
    """The processor, and sfod's precision on it."""
    cfg, _ = adaptation_config(config, "mean_teacher", overrides)
    if cfg.MODEL.DEVICE.startswith("cuda"):
        processor = torch.cuda.get_device_name()
    else:
        name = re.findall(r"model name\s*: (.*)", read_text(Path("/proc/cpuinfo")))[0]
        instructions = torch.backends.cpu.get_cpu_capability()
        processor = f"{torch.get_num_threads()} cores of an {name} ({instructions})"
    return f"{processor}, with PyTorch {torch.__version__}. sfod trains in {precision(cfg)}."


def main() -> None:
    benchmark, overrides = Path(sys.argv[1]), sys.argv[2:]
    os.environ["DETECTRON2_DATASETS"] = str(benchmark / "data")
    config, weights = model_files(benchmark / "models")
    settings = ["SFOD.CLASSES", ",".join(CLASSES), *overrides]
    lines = [describe_machine(config, overrides), ""]
    lines += ["| Job | Stock: images/s | GB | sfod: images/s | GB | Speed-up |", "|---" * 6 + "|"]
    with TemporaryDirectory() as folder:
        rows = {f"A step of `{x}`": (x, DATA) for x in ("mean_teacher", "soap", "da_faster")}
        rows["`evaluate`"] = ("evaluate", DATA)
        for size in SIZES:
            for kind, path in write_footage(Path(folder), size).items():
                rows[f"`predict` on {kind}, {size[0]}×{size[1]}"] = ("predict", str(path))
        for title, (name, data) in rows.items():
            stock, ours = compare(Job(name, config, weights, data, settings))
            cells = [f"{x.speed:.2f} | {x.memory:.1f}" for x in (stock, ours)]
            lines.append(f"| {title} | {' | '.join(cells)} | {ours.speed / stock.speed:.1f}× |")
            print(lines[-1], flush=True)
        lines.append("")
        for line in command_table(config, weights, Path(folder)):
            lines.append(line)
            print(line, flush=True)
    write_text(PAGE, TABLE.sub("\n".join(lines), read_text(PAGE)))


if __name__ == "__main__":
    main()
