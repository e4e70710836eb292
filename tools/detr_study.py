#!/usr/bin/env python
"""Adapt facebook/detr-resnet-50 to parts of the benchmark, and check what it forgets.

    tools/detr_study.py BENCHMARK SHIFT ...

Forgetting is measured on photos of animals, which no driving scene shows: it is the fraction of the
source model's confident boxes there that the adapted model still finds with confidence. Runs are
kept in output/detr.
"""

import os
import sys
from pathlib import Path

import torch
from experiments import SHIFTS, steady_ap50

import sfod
from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.data.images import read_image
from sfod.data.views import CONFIDENT_SCORE
from sfod.engine.runtime import keep_freed_memory
from sfod.modeling.fusion import matches
from sfod.report.results import read_results

MODEL = "facebook/detr-resnet-50"
OUTPUT = Path("output/detr")
PARTS = {"fog": ("15%", "30%"), "night": ("15%", "15%"), "day": ("8%", "15%")}  # of train and val
ANIMALS = ("dog", "elephant", "giraffe", "horse")
PHOTOS = 12  # of each


@torch.no_grad()
def kept_animals(adapted: Path, photos: Path) -> tuple[int, int]:
    """How many of the source model's boxes on animals the `adapted` one keeps, and of how many."""
    files = [file for name in ANIMALS for file in sorted((photos / name).iterdir())[:PHOTOS]]
    found = []
    for name in (MODEL, adapted):
        cfg, weights, classes = open_model(None, "", [], name=name)
        model = load_model(cfg, weights)
        animals = torch.tensor([classes.index(animal) for animal in ANIMALS])
        outputs = (model([{"image": read_image(str(file), [])}])[0] for file in files)
        boxes = (output["instances"].to("cpu") for output in outputs)
        found.append(
            [x[(x.scores >= CONFIDENT_SCORE) & torch.isin(x.pred_classes, animals)] for x in boxes]
        )
    kept = torch.cat([matches(*both).any(dim=1) for both in zip(*found)])
    return int(kept.sum()), len(kept)


def main() -> None:
    data = Path(sys.argv[1], "data")
    os.environ["DETECTRON2_DATASETS"] = str(data)
    keep_freed_memory()
    for shift in sys.argv[2:]:
        train, val = (f"{name}[:{part}]" for name, part in zip(SHIFTS[shift], PARTS[shift]))
        folder = OUTPUT / shift
        if val not in read_results(folder):
            sfod.adapt(model=MODEL, images=train, output=folder, dataset=val, resume=True)
        result = read_results(folder)[val]
        kept, total = kept_animals(folder / "model", data / "pacs/photo")
        print(
            f"{shift}: from {steady_ap50(result['source']):.1f} to {steady_ap50(result):.1f} on "
            f"{result['protocol']['images']} frames; {kept} of {total} animals are kept."
        )


if __name__ == "__main__":
    main()
