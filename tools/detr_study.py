#!/usr/bin/env python
"""Adapt facebook/detr-resnet-50 to parts of the benchmark, and check what it forgets.

    tools/detr_study.py BENCHMARK SHIFT ...

Forgetting is measured on photos of animals, which no driving scene shows: it is the fraction of the
source model's confident boxes there that the adapted model still finds with confidence. Any
change loses some doubtful boxes, so the source model on mirrored photos is counted in the same way.
Runs are kept in output/detr.
"""

import os
import sys
from pathlib import Path

import torch
from detectron2.structures import Instances
from experiments import SHIFTS, steady_ap50

import sfod
from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.data.images import read_image
from sfod.data.loader import fit_to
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
def find_animals(name: str | Path, photos: Path, mirror: bool = False) -> list[Instances]:
    """A model's confident boxes on animals in each photo, which it sees flipped if `mirror`."""
    cfg, weights, classes = open_model(None, "", [], name=name)
    model = load_model(cfg, weights)
    animals = torch.tensor([classes.index(animal) for animal in ANIMALS])
    files = [file for animal in ANIMALS for file in sorted((photos / animal).iterdir())[:PHOTOS]]
    flips, found = [-1] if mirror else [], []
    for file in files:
        boxes = model([{"image": read_image(str(file), []).flip(flips)}])[0]["instances"].to("cpu")
        boxes = fit_to(boxes, boxes.image_size, flips)
        is_animal = torch.isin(boxes.pred_classes, animals)
        found.append(boxes[is_animal & (boxes.scores >= CONFIDENT_SCORE)])
    return found


def count_kept(source: list[Instances], other: list[Instances]) -> int:
    """How many of the `source` boxes are among the `other` ones."""
    return sum(int(matches(*both).any(dim=1).sum()) for both in zip(source, other))


def main() -> None:
    data = Path(sys.argv[1], "data")
    os.environ["DETECTRON2_DATASETS"] = str(data)
    keep_freed_memory()
    photos = data / "pacs/photo"
    source = find_animals(MODEL, photos)
    total, mirrored = sum(map(len, source)), find_animals(MODEL, photos, mirror=True)
    print(f"On mirrored photos the source keeps {count_kept(source, mirrored)} of {total} animals.")
    for shift in sys.argv[2:]:
        train, val = (f"{name}[:{part}]" for name, part in zip(SHIFTS[shift], PARTS[shift]))
        folder = OUTPUT / shift
        if val not in read_results(folder):
            sfod.adapt(model=MODEL, images=train, output=folder, dataset=val, resume=True)
        result = read_results(folder)[val]
        kept = count_kept(source, find_animals(folder / "model", photos))
        print(
            f"{shift}: from {steady_ap50(result['source']):.1f} to {steady_ap50(result):.1f} on "
            f"{result['protocol']['images']} frames; {kept} of {total} animals are kept."
        )


if __name__ == "__main__":
    main()
