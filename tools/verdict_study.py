#!/usr/bin/env python
"""Measure the verdict without labels against the true gain, on pairs of models over real shifts.

    tools/verdict_study.py BENCHMARK [SHIFT ...]

It needs the runs of `tools/results.py BENCHMARK '[fn]*/default'`, and takes the
held-out images and the teachers' boxes from each shift's default run. The true gain is over person,
car and truck, on 40% of the val frames. Finished pairs are kept in output/results/verdicts.
"""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from experiments import CLASSES, OUTPUT, SHIFTS, model_files, steady_ap50

from sfod.api.inputs import open_model
from sfod.checkpoint.resume import RESUME_FILE
from sfod.checkpoint.serialization import read_file
from sfod.checkpoint.weights import load_model, read_weights
from sfod.engine.inference import collect, score
from sfod.engine.run import MODEL_FILE, build_learner
from sfod.engine.runtime import keep_freed_memory
from sfod.evaluation import Detections
from sfod.files import read_json, write_text
from sfod.methods import build_method, open_domains
from sfod.methods.default.statistics import State, copy_state
from sfod.methods.domains import open_labels
from sfod.modeling.fusion import unpack
from sfod.modeling.norms.batch_norm import measure_statistics
from sfod.verdict import Evidence, Predictions, decide

OTHER_SHIFT = {"fog": "night", "night": "fog"}


def blend(first: State, second: State, share: float) -> State:
    """`first`, moved a `share` of the way to `second`."""
    return {k: v.lerp(second[k], share) if v.is_floating_point() else v for k, v in first.items()}


def damage(state: State, strength: float) -> State:
    """With noise on each weight matrix, of `strength` times its standard deviation."""
    torch.manual_seed(0)
    noise = {k: v.std() * torch.randn_like(v) for k, v in state.items() if v.dim() > 1}
    return state | {key: state[key] + strength * value for key, value in noise.items()}


def variants(shift: str, source: State, adabn: State) -> Iterator[tuple[str, State]]:
    """The models that are each paired with the source model."""

    def result(name: str) -> State:
        return read_weights(str(OUTPUT / name / MODEL_FILE)).state or {}

    default = result(f"{shift}/default")
    yield "a third of the target's statistics", blend(source, adabn, 1 / 3)
    yield "two thirds of them", blend(source, adabn, 2 / 3)
    yield "AdaBN", adabn
    yield "the default method", default
    yield "half way to it", blend(source, default, 0.5)
    yield "adapted to the other shift", result(f"{OTHER_SHIFT[shift]}/default")
    for strength in (0.1, 0.2):
        yield f"the default method, damaged by {strength}", damage(default, strength)
        yield f"the source model, damaged by {strength}", damage(source, strength)


def study(models: Path, shift: str) -> Iterator[dict[str, Any]]:
    """For each pair: its `name`, the `true` gain, and the verdict's `gain` and `decision`."""
    config, weights = model_files(models)
    target, val = SHIFTS[shift]
    settings = ["SFOD.CLASSES", CLASSES, "SFOD.TARGET", [target]]
    cfg, start, _ = open_model(config, "default", settings, weights)
    learner, domains = build_learner(cfg, load_model(cfg, start)).eval(), open_domains(cfg, CLASSES)
    network, labels = learner.student, open_labels(cfg, f"{val}[:40%]", CLASSES)
    guard = read_file(OUTPUT / shift / "default" / RESUME_FILE)["guard"]
    held_out, fused = guard["sample"]["held_out"], unpack(guard["labels"])
    files = [domains.deployed.files[index] for index in held_out]

    def measure() -> tuple[float, list[Detections]]:
        with learner.autocast():
            found = collect(cfg, network, files, "Comparing", lambda _, x: Detections.of(x))
            return steady_ap50(score(cfg, network, labels, "Scoring")), found

    source, (source_ap, source_boxes) = copy_state(network), measure()
    with torch.no_grad():
        passes = build_method(cfg, domains).calibration_passes(learner, "Target statistics")
        measure_statistics(network, passes, learner.rois)
    for name, state in variants(shift, source, copy_state(network)):
        path = OUTPUT / "verdicts" / shift / f"{name}.json"
        if not path.exists():
            network.load_state_dict(state)
            ap, boxes = measure()
            found = Predictions(files, source_boxes, boxes)
            teachers, counts = [fused[index] for index in held_out], list(held_out.values())
            evidence = Evidence.from_teachers(teachers, counts, found, len(CLASSES))
            pair = {"name": f"{shift}: {name}", "true": ap - source_ap}
            write_text(path, json.dumps(pair | vars(decide([evidence], CLASSES, 0.5))))
        yield read_json(path)


def main() -> None:
    benchmark, *shifts = sys.argv[1:]
    os.environ["DETECTRON2_DATASETS"] = str(Path(benchmark, "data"))
    keep_freed_memory()
    pairs = [x for shift in shifts or OTHER_SHIFT for x in study(Path(benchmark, "models"), shift)]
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
