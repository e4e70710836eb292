"""Run under torchrun by test_runs.py: after each method, both processes hold the same state."""

import sys

from detectron2.utils import comm
from support import SHRINK, TINY, changed, flat

import sfod
from sfod.api.common import open_model
from sfod.engine.run import fit
from sfod.methods import Domains


@sfod.LABELERS.register()
def none_in_process_one(detections):
    return sfod.modeling.labelers.threshold(detections, 2.0 if comm.get_rank() else 0.0, 2.0)


def check(name, method, *overrides):
    settings = {key: value for key, value in SHRINK.items() if key.startswith("S")} | {
        "MODEL.WEIGHTS": sys.argv[1],
        "MODEL.DEVICE": "cpu",
        "OUTPUT_DIR": f"{sys.argv[2]}/{name}",
        "SFOD.TARGET": ["foggy_cityscapes_0.02_train"],
        "SFOD.LABELER": {"none_in_process_one": {}},
        "SFOD.ACCUMULATE": 2,
        "SOLVER.IMS_PER_BATCH": 4,
    }
    cfg, weights, classes = open_model(TINY, method, [*flat(settings), *overrides])
    outcome = fit(cfg, weights, classes, Domains.open(cfg, classes), resume=False)
    first, second = comm.all_gather(outcome.learner.state_dict())
    assert not changed(first, second), (name, changed(first, second))
    if comm.is_main_process():
        print(name, "identical")


LABELED = ["DATASETS.TRAIN", "cityscapes_train"]
for recipe in sfod.config.recipe_names():
    check(recipe, recipe, *LABELED * (recipe in ("da_faster", "source")))
check(
    "every loss", "tent", *LABELED, "SFOD.LOSSES", {name: {"weight": 0.01} for name in sfod.LOSSES}
)
