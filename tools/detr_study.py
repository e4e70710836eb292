#!/usr/bin/env python
"""Adapt facebook/detr-resnet-50 to the benchmark's shifts, and check what it forgets.

    tools/detr_study.py BENCHMARK SHIFT ...

It needs a GPU, or most of a day for each shift. Forgetting is measured on photos of animals, which
no driving scene shows. Any change loses some doubtful boxes, so the source model on mirrored photos
is counted in the same way. Runs are kept in output/detr.
"""

import os
import sys
from pathlib import Path
from typing import NamedTuple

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
ANIMALS = ("dog", "elephant", "giraffe", "horse")


class Animals(NamedTuple):
    """A model's confident boxes on animals in each photo, and the class that each photo shows."""

    boxes: list[Instances]
    classes: list[int]


@torch.no_grad()
def find_animals(name: str | Path, photos: Path, mirror: bool = False) -> Animals:
    """What a model finds in the photos, which it sees flipped if `mirror`."""
    cfg, weights, classes = open_model(None, "", [], name=name)
    model = load_model(cfg, weights)
    animals = torch.tensor([classes.index(animal) for animal in ANIMALS])
    files = [file for animal in ANIMALS for file in sorted((photos / animal).iterdir())]
    flips, found = [-1] if mirror else [], []
    for file in files:
        boxes = model([{"image": read_image(str(file), []).flip(flips)}])[0]["instances"].to("cpu")
        boxes = fit_to(boxes, boxes.image_size, flips)
        is_animal = torch.isin(boxes.pred_classes, animals)
        found.append(boxes[is_animal & (boxes.scores >= CONFIDENT_SCORE)])
    return Animals(found, [classes.index(file.parent.name) for file in files])


def describe(source: Animals, other: Animals) -> str:
    """In how many photos `other` finds the animal, and how many of the `source` boxes it keeps."""
    right = sum(label in boxes.pred_classes for boxes, label in zip(*other))
    kept = sum(int(matches(*both).any(dim=1).sum()) for both in zip(source.boxes, other.boxes))
    return (
        f"finds the animal in {right} of {len(other.boxes)} photos, "
        f"and keeps {kept} of {sum(map(len, source.boxes))} boxes"
    )


def main() -> None:
    data = Path(sys.argv[1], "data")
    os.environ["DETECTRON2_DATASETS"] = str(data)
    keep_freed_memory()
    photos = data / "pacs/photo"
    source = find_animals(MODEL, photos)
    print(f"The source model {describe(source, source)}.")
    print(f"On mirrored photos it {describe(source, find_animals(MODEL, photos, mirror=True))}.")
    for shift in sys.argv[2:]:
        (train, val), folder = SHIFTS[shift], OUTPUT / shift
        if val not in read_results(folder):
            sfod.adapt(model=MODEL, images=train, output=folder, dataset=val, resume=True)
        result = read_results(folder)[val]
        print(
            f"{shift}: from {steady_ap50(result['source']):.1f} to {steady_ap50(result):.1f}. "
            f"It {describe(source, find_animals(folder / 'model', photos))}."
        )


if __name__ == "__main__":
    main()
