"""Helpers, and generated data in the layouts that the public data sets have."""

import gc
import json
import shutil
from fractions import Fraction
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from detectron2.modeling import ResNet
from detectron2.structures import Boxes, Instances
from PIL import Image

from sfod import LOSSES, SfodError
from sfod.checkpoint.weights import read_weights
from sfod.config.merge import lookup
from sfod.config.yaml_files import read_recipe
from sfod.data.readers.cityscapes import Cityscapes
from sfod.data.video import writing_video
from sfod.demo.scenes import write_cityscapes
from sfod_cli import main

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests" / "tiny.yaml"
MODELS = {
    "detection": TINY,
    "classification": ROOT / "configs/source_pacs.yaml",
    "segmentation": ROOT / "configs/source_camvid.yaml",
}

# Overrides that shrink any shipped model.
SHRINK = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 2,
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 4,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 30,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 30,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 16,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 16,
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
    "SFOD.BACKBONES.vgg16.widths": [4, 4, 8, 8, 8],
    "SFOD.CLASSIFIER.NAME": "test_resnet",
    "SFOD.SURVEY_IMAGES": 2,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 2,
}


def shallow_resnets():
    """Within this, a ResNet of `SHRINK`'s widths has one block a stage. `TINY` keeps its depth."""
    make_stage = ResNet.make_stage

    def first_block(block_class, num_blocks, **sizes):
        if sizes["out_channels"] == 4 * sizes.get("bottleneck_channels", 0) <= 64:
            num_blocks, sizes["stride_per_block"] = 1, sizes["stride_per_block"][:1]
        return make_stage(block_class, num_blocks, **sizes)

    return mock.patch.object(ResNet, "make_stage", first_block)


def collect_garbage_rarely():
    """Keep the imported libraries' objects out of every search for garbage."""
    gc.freeze()
    gc.set_threshold(100_000)


def flat(overrides):
    return [item for pair in overrides.items() for item in pair]


def run(*arguments, status=0):
    """The `sfod` command, in this process."""
    assert main([str(argument) for argument in arguments]) == status


def weights_of(path):
    path = Path(path)
    return torch.load(path / "model_final.pth" if path.is_dir() else path, weights_only=True)[
        "model"
    ]


def trained_of(folder):
    """The model as training left it, whichever the guard then shipped."""
    keys, state = weights_of(folder), read_weights(str(Path(folder, "resume.pth"))).state
    return {key: state[key] for key in keys}


def changed(first, second):
    """The keys whose values differ at all."""
    assert first.keys() == second.keys()
    return {key for key in first if not torch.equal(first[key], second[key])}


def tensors_of(output):
    """A model's output for one image, as a dict of tensors."""
    if "instances" not in output:
        return {key: torch.as_tensor(value) for key, value in output.items()}
    found = output["instances"]
    return {"boxes": found.pred_boxes.tensor, "scores": found.scores, "classes": found.pred_classes}


def detections(*rows):
    """From (x1, y1, x2, y2, score, class), on an image of 100×100."""
    table = torch.tensor(rows).float().view(-1, 6)
    fields = {"scores": table[:, 4], "pred_classes": table[:, 5].long()}
    return Instances((100, 100), pred_boxes=Boxes(table[:, :4]), **fields)


def results_of(folder):
    return json.loads((folder / "results.json").read_text(encoding="utf-8"))


def write(path, content):
    """Text, an image's pixels or a JSON value, in a new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_video(path, frames):
    """RGB images as an H.264 file of ten frames a second."""
    with writing_video(path, Fraction(10)) as append:
        for pixels in frames:
            append(np.ascontiguousarray(pixels))
    return path


def blank(height=20, width=40):
    return np.zeros((height, width, 3), np.uint8)


def voc_xml(*objects):
    """From (name, xmin, ymin, xmax, ymax, difficult)."""
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax>"
        "<ymax>{}</ymax></bndbox><difficult>{}</difficult></object>\n"
    )
    things = "".join(template.format(*thing) for thing in objects)
    return f"<annotation>\n<filename>another.png</filename>\n{things}</annotation>\n"


def write_data_root(root):
    for split, count in {"train": 8, "val": 4}.items():
        write_cityscapes(root / "cityscapes", split, count)
        entries = []
        for index, frame in enumerate(Cityscapes(root / "cityscapes", split).frames()):
            pixels = np.array(Image.open(frame.file_name))
            boxes = list(zip(frame.names, frame.boxes.tolist()))
            write(root / f"bdd100k/images/100k/{split}/{index}.jpg", pixels)
            labels = [
                {"category": n, "box2d": dict(zip(("x1", "y1", "x2", "y2"), b))} for n, b in boxes
            ]
            time = "night" if index % 4 == 3 else "daytime"
            entries.append(
                {"name": f"{index}.jpg", "attributes": {"timeofday": time}, "labels": labels}
            )
            cars = [box for name, box in boxes if name == "car"]
            write(root / f"sim10k/VOC2012/JPEGImages/{split}{index}.jpg", pixels)
            write(
                root / f"sim10k/VOC2012/Annotations/{split}{index}.xml",
                voc_xml(*(("car", *b, 0) for b in cars)),
            )
            write(root / f"kitti/training/image_2/{split}{index}.png", pixels)
            lines = ["Car 0 0 0 {} {} {} {} 0 0 0 0 0 0 0\n".format(*box) for box in cars]
            write(root / f"kitti/training/label_2/{split}{index}.txt", "".join(lines))
            for time in ("day", "dusk"):
                write(root / f"camvid/{time}_{split}/images/{index}.jpg", pixels)
                write(root / f"camvid/{time}_{split}/masks/{index}.png", pixels[..., 0] // 24)
        write(root / f"bdd100k/labels/bdd100k_labels_images_{split}.json", entries)
    for index in range(7):
        for domain in ("photo", "sketch"):
            (root / f"pacs/{domain}/class {index}").mkdir(parents=True)
            image = root / f"bdd100k/images/100k/train/{index}.jpg"
            shutil.copy(image, root / f"pacs/{domain}/class {index}")


def losses_for(task):
    """The shipped losses that work on a task with one source domain."""
    barred = {"domains", "segmenter", "dense", "detector"} - {
        "detection": {"dense", "detector"},
        "segmentation": {"dense", "segmenter"},
    }.get(task, set())
    shipped = {name: loss for name, loss in LOSSES.items() if loss.__module__.startswith("sfod.")}
    return [name for name, loss in shipped.items() if not barred & set(getattr(loss, "needs", ()))]


def settings_for(recipe, task):
    """Overrides that shrink a recipe, and give it the generated data that it needs."""
    sources, target = {
        "detection": (["cityscapes_train", "bdd100k_train"], "foggy_cityscapes_0.02_val"),
        "classification": (["pacs/photo", "pacs/sketch[:80%]"], "pacs/sketch"),
        "segmentation": (["camvid/day_train", "camvid/day_val"], "camvid/dusk_val"),
    }[task]
    layers = read_recipe(recipe, task)
    data = [lookup(layer, "SFOD.DATA") for layer in layers if lookup(layer, "SFOD.DATA")]
    data = data[-1] if data else "source" * (recipe == "source")
    smaller = {
        "stylized": {"SFOD.VIEWS.stylize": {"pretrained": False, "steps": 2}},
        "projection": {"SFOD.LAYERS.target_projection": {"fitting_steps": 3, "search_steps": 3}},
        "seg_sfda": {"SFOD.LOSSES.generated_distillation.size": 32},
        "target_norm": {"SOLVER.MAX_ITER": 0},
    }
    sizes = {key: value for key, value in SHRINK.items() if task != "detection" or key[0] == "S"}
    side = {"detection": 64, "classification": 40, "segmentation": 32}[task]
    return sizes | {
        "INPUT.MIN_SIZE_TRAIN": (side,),
        "INPUT.MIN_SIZE_TEST": side,
        "SFOD.RECIPE": recipe,
        "SFOD.GUARD": False,
        "SFOD.PRECISION": "float32",
        "SFOD.SURVEY_IMAGES": 4,
        "SOLVER.IMS_PER_BATCH": 4,
        "DATASETS.TRAIN": sources * bool(data),
        "DATASETS.TEST": [],
        "SFOD.TARGET": [target] * (data != "source"),
        **smaller.get(recipe, {}),
    }


def tasks_of(recipe):
    """The tasks that a recipe is for."""

    def fits(task):
        try:
            return bool(read_recipe(recipe, task))
        except SfodError:
            return False

    return [task for task in ("classification", "segmentation", "detection") if fits(task)]
