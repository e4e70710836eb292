#!/usr/bin/env python
"""Measure the verdict without labels against the true gain, on pairs of models over real shifts.

    tools/verdict_study.py BENCHMARK FOG_RUN NIGHT_RUN

The runs are the output folders of `sfod adapt` with the benchmark's detector on each shift. They
give the held-out images and the teachers' boxes. The true gain is over person, car and truck, on
40% of the val frames. Each model's detections are kept in its run's folder, under `verdict_study`.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import yaml
from experiments import CLASSES, SHIFTS, model_files, steady_ap50

from sfod.api.inputs import open_model
from sfod.checkpoint.resume import RESUME_FILE
from sfod.checkpoint.serialization import read_file, save_file
from sfod.checkpoint.weights import load_model, read_weights
from sfod.engine.inference import collect, score
from sfod.engine.run import CONFIG_FILE, MODEL_FILE, build_learner
from sfod.engine.runtime import keep_freed_memory
from sfod.evaluation import Detections
from sfod.methods import build_method, open_domains
from sfod.methods.default.statistics import State, copy_state
from sfod.methods.domains import open_labels
from sfod.modeling.fusion import unpack
from sfod.modeling.norms.batch_norm import measure_statistics
from sfod.verdict import Evidence, Predictions, decide


def blend(first: State, second: State, share: float) -> State:
    """`first`, moved a `share` of the way to `second`."""
    return {k: v.lerp(second[k], share) if v.is_floating_point() else v for k, v in first.items()}


def damage(state: State, strength: float) -> State:
    """With noise on each weight matrix, of `strength` times its standard deviation."""
    torch.manual_seed(0)
    noise = {k: v.std() * torch.randn_like(v) for k, v in state.items() if v.dim() > 1}
    return state | {key: state[key] + strength * value for key, value in noise.items()}


def variants(
    run: Path, other_run: Path, source: State, adabn: State
) -> Iterator[tuple[str, State]]:
    """The models that are each paired with the source model."""

    default, other = (read_weights(str(x / MODEL_FILE)).state or {} for x in (run, other_run))
    yield "a third of the target's statistics", blend(source, adabn, 1 / 3)
    yield "two thirds of them", blend(source, adabn, 2 / 3)
    yield "AdaBN", adabn
    yield "the default method", default
    yield "half way to it", blend(source, default, 0.5)
    yield "adapted to the other shift", other
    for strength in (0.1, 0.2):
        yield f"the default method, damaged by {strength}", damage(default, strength)
        yield f"the source model, damaged by {strength}", damage(source, strength)


def study(models: Path, shift: str, run: Path, other_run: Path) -> Iterator[dict[str, Any]]:
    """For each pair: its `name`, the `true` gain, and the verdict's `gain` and `decision`."""
    config, weights = model_files(models)
    target = yaml.safe_load((run / CONFIG_FILE).read_text(encoding="utf-8"))["SFOD"]["TARGET"]
    settings = ["SFOD.CLASSES", CLASSES, "SFOD.TARGET", target, "OUTPUT_DIR", str(run)]
    cfg, start, _ = open_model(config, "default", settings, weights)
    learner, domains = build_learner(cfg, load_model(cfg, start)).eval(), open_domains(cfg, CLASSES)
    network, labels = learner.student, open_labels(cfg, f"{SHIFTS[shift][1]}[:40%]", CLASSES)
    guard = read_file(run / RESUME_FILE)["guard"]
    held_out, fused = guard["sample"]["held_out"], unpack(guard["labels"])
    files = [domains.deployed.files[index] for index in held_out]

    def measure(name: str, state: State) -> tuple[float, list[Detections]]:
        """A model's true AP50, and its detections on the held-out images."""
        path = run / "verdict_study" / f"{name}.pth"
        if not path.exists():
            network.load_state_dict(state)
            found = collect(cfg, network, files, "Comparing", lambda _, x: Detections.of(x))
            boxes = [[torch.from_numpy(part) for part in image] for image in found]
            ap = steady_ap50(score(cfg, network, labels, "Scoring"))
            save_file(path, {"AP50": ap, "boxes": boxes})
        stored = read_file(path)
        return stored["AP50"], [
            Detections(*(x.numpy() for x in image)) for image in stored["boxes"]
        ]

    source = copy_state(network)
    with torch.no_grad():
        passes = build_method(cfg, domains).calibration_passes(learner, "Target statistics")
        measure_statistics(network, passes, learner.rois)
    adabn = copy_state(network)
    source_ap, source_boxes = measure("source", source)
    teachers, counts = [fused[index] for index in held_out], list(held_out.values())
    for name, state in variants(run, other_run, source, adabn):
        ap, boxes = measure(name, state)
        found = Predictions(files, source_boxes, boxes)
        evidence = Evidence.from_teachers(teachers, counts, found, len(CLASSES))
        verdict = decide([evidence], CLASSES, 0.5)
        yield {"name": f"{shift}: {name}", "true": ap - source_ap} | vars(verdict)


def main() -> None:
    benchmark, fog, night = map(Path, sys.argv[1:])
    os.environ["DETECTRON2_DATASETS"] = str(benchmark / "data")
    keep_freed_memory()
    models = benchmark / "models"
    pairs = [*study(models, "fog", fog, night), *study(models, "night", night, fog)]
    print("| Pair | True | Estimate | Interval | Decision |\n" + "|---" * 5 + "|")
    for x in pairs:
        figures = f"{x['true']:+.1f} | {x['gain']:+.1f} | {x['interval']}"
        print(f"| {x['name']} | {figures} | {x['decision']} |")
    for kind, chosen in {
        "losses above 0.5": [x for x in pairs if x["true"] < -0.5],
        "gains above 2": [x for x in pairs if x["true"] > 2],
    }.items():
        print(f"Deployed {sum(x['decision'] == 'deploy' for x in chosen)} of {len(chosen)} {kind}.")
    print(f"Mean error: {mean(abs(x['gain'] - x['true']) for x in pairs):.2f} AP50.")


if __name__ == "__main__":
    main()
