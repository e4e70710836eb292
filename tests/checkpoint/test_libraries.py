"""Hugging Face's and torchvision's detectors, by `--model`."""

import json
import re
import zipfile

import pytest
import torch
import transformers
from library_detectors import (
    HUGGINGFACE,
    NAMES,
    TORCHVISION,
    huggingface_detector,
    torchvision_detector,
)
from PIL import Image
from safetensors.torch import load_file, save_file
from support import TINY, changed, detections, results_of, run, weights_of
from torchvision.transforms.functional import to_tensor

import sfod
from sfod.api.inputs import open_model
from sfod.checkpoint.weights import load_model
from sfod.engine.run import build_learner
from sfod.engine.updater import Updater
from sfod.methods import build_method, open_domains
from sfod.methods.default import teacher
from sfod.methods.default.dehazing import can_learn_dehazing, learn_dehazing
from sfod.methods.default.statistics import copy_state
from sfod.methods.teachers import huggingface
from sfod.modeling.adapters.parts import stage_modules, stage_parameters
from sfod.modeling.build import adapter_for
from sfod.modeling.fast.separate_norms import FoldedNorm

BRIEF = ["SOLVER.IMS_PER_BATCH", 2, "SFOD.SURVEY_IMAGES", 2, "SFOD.METHOD.consensus.sample", 2]
BRIEF += ["SFOD.METHOD.consensus.gains", [], "SFOD.LABELER.threshold.score", 0.06]
BRIEF += ["SFOD.METHOD.consensus.scales", [1.5], "SOLVER.BASE_LR", 0.01, "SFOD.EMA", 0.5]
KINDS = [*HUGGINGFACE, *TORCHVISION]


@pytest.fixture(scope="module")
def images(data):
    return data / "bdd100k/images/100k/val"


def model_options(kind, folder):
    if kind in HUGGINGFACE:
        return ["--model", huggingface_detector(kind, folder / "source")]
    weights = torchvision_detector(kind, folder / "source.pth", frozen_norm=kind != "fcos")
    return ["--model", f"torchvision://{kind}_small", "--weights", weights]


@torch.no_grad()
def by_its_library(kind, path, image):
    """The model's state and its detections on an image, best first, with no code of sfod's."""
    if kind in HUGGINGFACE:
        model = transformers.AutoModelForObjectDetection.from_pretrained(path)
        processor = transformers.AutoImageProcessor.from_pretrained(path)
        outputs = model(**processor(images=image, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(outputs, 0.05, [image.size[::-1]])
        assert model.config.id2label == NAMES
    else:
        model = TORCHVISION[kind]().eval()
        model.load_state_dict(torch.load(path, weights_only=True))
        (found,) = model([to_tensor(image)])
    order = found["scores"].argsort(descending=True)
    return model.state_dict(), {key: value[order] for key, value in found.items()}


def assert_predicts(options, wanted, image, output):
    run("predict", *options, "--images", image, "--output", output, "--no-draw")
    content = json.loads((output / "predictions.json").read_text())
    boxes, first = content["annotations"], content["categories"][0]["id"]
    assert len(boxes) == len(wanted["scores"]) > 0
    assert [x["score"] for x in boxes] == pytest.approx(wanted["scores"].tolist(), abs=2e-4)
    own = torch.tensor([[*x["bbox"], x["category_id"] - first] for x in boxes])
    own[:, 2:4] += own[:, :2]
    theirs = torch.cat([wanted["boxes"], wanted["labels"][:, None]], dim=1)
    assert torch.cdist(own, theirs, p=float("inf")).amin(dim=0).max() < 0.05


@pytest.mark.parametrize("kind", KINDS)
def test_it_predicts_as_its_library_adapts_on_a_gpu_resumes_and_loads_there(
    gpu, kind, images, tmp_path
):
    options, image = model_options(kind, tmp_path), images / "0.jpg"
    before, wanted = by_its_library(kind, options[-1], Image.open(image))
    assert_predicts(options, wanted, image, tmp_path / "before")

    out = tmp_path / "out"
    adapt = ["adapt", *options, "--images", images, "--output", out, "--teacher", "none", *BRIEF]
    with gpu():
        run(*adapt, "SOLVER.MAX_ITER", 1)
    first = weights_of(out)
    run(*adapt, "SOLVER.MAX_ITER", 2, "--resume")
    assert changed(first, weights_of(out)) and torch.load(out / "resume.pth")["failed_steps"] == 0

    result = out / ("model" if kind in HUGGINGFACE else "state_dict.pth")
    after, wanted = by_its_library(kind, result, Image.open(image))
    assert any(after[key].dim() > 1 for key in changed(before, after))
    gives_scores = re.compile(
        r"cls_score|classification_head\.cls_logits|classifier|\bclass_embed|score_head"
    )
    assert any(map(gives_scores.search, before))
    assert not any(map(gives_scores.search, changed(before, after)))
    assert_predicts([*options[:-1], result], wanted, image, tmp_path / "after")


@pytest.mark.parametrize("kind", ["detr", "rt_detr", "fasterrcnn"])
def test_its_first_stages_can_learn_to_undo_haze(gpu, kind, tmp_path):
    options = model_options(kind, tmp_path)
    cfg, weights, _ = open_model(None, "default", [], *options[3:] or [None], options[1])
    model, adapter = load_model(cfg, weights), adapter_for(cfg)
    images, seen = torch.rand(2, 3, 64, 64) * 64 + 180, []
    with stage_modules(model, "stem")[0].register_forward_pre_hook(lambda _, x: seen.append(x[0])):
        adapter(model, list(images)).detections()
    assert torch.allclose(adapter.normalize(model, images), seen[0], atol=1e-5)
    with gpu():
        cfg.MODEL.DEVICE = "cuda"
        model = load_model(cfg, weights)
        before = copy_state(model)
        assert can_learn_dehazing(model)
        learn_dehazing(model, adapter, images.to("cuda"))
        assert changed(before, copy_state(model))


@pytest.mark.parametrize(
    ("kind", "format"),
    [*((kind, "onnx") for kind in KINDS), ("detr", "torchscript"), ("fasterrcnn", "torchscript")],
)
def test_it_exports(kind, format, tmp_path, capsys):
    run("export", *model_options(kind, tmp_path), "--format", format, "--output", tmp_path / "out")
    assert "It matches the PyTorch model" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "taught"),
    [("detr", [3]), ("yolos", [3]), ("deformable_detr", [1, 2, 3]), ("fasterrcnn", [1, 2, 3])],
)
def test_a_detector_that_overstates_its_scores_gets_a_higher_threshold(kind, taught, tmp_path):
    options = model_options(kind, tmp_path)
    cfg, weights, _ = open_model(None, "default", [], *options[3:] or [None], options[1])
    labeler = build_learner(cfg, load_model(cfg, weights)).labeler
    rows = [[0, 0, 9, 9, score, label] for label, score in enumerate([0.39, 0.41, 0.59, 0.61])]
    assert labeler(detections(*rows)).gt_classes.tolist() == taught


def test_in_haze_the_first_stages_learn_to_undo_it_and_then_rest(images, tmp_path, monkeypatch):
    monkeypatch.setattr(teacher, "look_hazy", lambda images: True)
    monkeypatch.setattr(teacher, "prefers_dehazing", lambda *consistencies: True)
    options, out = model_options("detr", tmp_path), tmp_path / "out"
    adapt = ["adapt", *options, "--images", images, "--output", out, "--teacher", "none", *BRIEF]
    run(*adapt, "SOLVER.MAX_ITER", 1)
    cfg, weights, _ = open_model(None, "", [], None, options[1])
    source = load_model(cfg, weights)
    stem = set(stage_parameters(source, "stem"))
    keys = {name for name, parameter in source.named_parameters() if parameter in stem}
    first = weights_of(out)
    assert keys & set(changed(source.state_dict(), first))
    run(*adapt, "SOLVER.MAX_ITER", 2, "--resume")
    moved = set(changed(first, weights_of(out)))
    assert moved and not moved & keys
    (optimizer,) = torch.load(out / "resume.pth")["optimizers"]
    idle = {i for group in optimizer["param_groups"] if not group["lr"] for i in group["params"]}
    assert idle and not idle & optimizer["state"].keys()  # Adam has seen no gradient of theirs


def test_evaluate_and_suggest(images, tmp_path):
    detr = huggingface_detector("detr", tmp_path / "detr")
    scores = sfod.evaluate(model=detr, dataset="bdd100k_val", output=tmp_path / "scores")
    assert "car" in scores["bdd100k_val"]["per_class_AP50"]
    path = sfod.suggest(model=detr, images=images, count=2, output=tmp_path / "s", teacher="none")
    names = [category["name"] for category in json.loads(path.read_text())["categories"]]
    assert names == ["N/A 0", "person", "car", "truck", "bus", "N/A 5"]


def test_the_background_of_a_torchvision_model_needs_no_name(tmp_path):
    options = [*model_options("fasterrcnn", tmp_path), "--classes", "person,car,truck,bus,kite"]
    run("evaluate", *options, "--dataset", "bdd100k_val", "--output", tmp_path)
    assert "car" in results_of(tmp_path)["bdd100k_val"]["per_class_AP50"]


def test_a_model_is_not_its_own_teacher(images, tmp_path, monkeypatch, capsys):
    source = huggingface_detector("detr", tmp_path / "source")
    monkeypatch.setattr(huggingface, "DEFAULT_MODEL", str(source))
    gentle = [*BRIEF, "SOLVER.BASE_LR", 1e-5, "SOLVER.MAX_ITER", 1, "--images", images]
    run("adapt", "--model", source, *gentle, "--output", tmp_path / "out")
    assert "Going on without that teacher" in capsys.readouterr().out
    adapted = ["--model", tmp_path / "out/model", "--output", tmp_path / "again"]
    run("adapt", *adapted, *gentle, "--teacher", source, status=1)
    assert "is the model that is being adapted" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--method", "soap"], "needs RoI features"),
        (["--method", "tent"], "needs RoI features"),
        (["SFOD.LAYERS.mixstyle", "{}"], "needs RoI features"),
        (["SFOD.LABELER.threshold.ignore_above", 0.1], "cannot ignore a box"),
        (["MODEL.RESNETS.DEPTH", 101], "would have no effect"),
        (["INPUT.FORMAT", "BGR"], "would have no effect"),
        (["INPUT.MIN_SIZE_TEST", 96], "its own size only"),
        (["--config-file", TINY], "either --model"),
    ],
)
def test_what_it_cannot_do_is_refused_at_the_start(arguments, message, images, tmp_path, capsys):
    options = [*model_options("rt_detr", tmp_path), "--images", images, "--output", tmp_path / "o"]
    run("adapt", *options, *arguments, status=1)
    assert message in capsys.readouterr().err and not (tmp_path / "o").exists()


def test_the_result_never_replaces_the_source(images, tmp_path, capsys):
    source = huggingface_detector("detr", tmp_path / "model")
    run("adapt", "--model", source, "--images", images, "--output", tmp_path, status=1)
    assert "would replace" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["lack", "also hold", "have another shape", "are damaged"])
def test_weights_load_strictly(fault, images, tmp_path, capsys):
    path = huggingface_detector("detr", tmp_path / "m") / "model.safetensors"
    state, key = load_file(path), "class_labels_classifier.bias"
    state |= {"also hold": {"x": torch.ones(1)}, "have another shape": {key: torch.ones(2)}}.get(
        fault, {}
    )
    save_file({k: x.clone() for k, x in state.items() if (k, fault) != (key, "lack")}, path)
    if fault == "are damaged":
        path.write_bytes(path.read_bytes()[:999])
    run("predict", "--model", path.parent, "--images", images, "--output", tmp_path, status=1)
    assert f"its weights {fault}" in capsys.readouterr().err


def test_a_processors_padding_is_no_part_of_the_image(tmp_path, detr):
    """The fixture's box is the middle quarter of what the network sees."""
    model = transformers.AutoModelForObjectDetection.from_pretrained(detr)
    size = {"size": {"max_height": 64, "max_width": 64}, "pad_size": {"height": 64, "width": 64}}
    model.save_pretrained(tmp_path)
    transformers.DetrImageProcessor(**size).save_pretrained(tmp_path)
    outside = huggingface.HuggingFaceTeacher("cpu", str(tmp_path))
    found = outside.detect(torch.zeros(3, 96, 128, dtype=torch.uint8), "")
    assert found.pred_boxes.tensor.tolist() == [[32, 32, 96, 96]]


def test_other_files_are_named_for_what_they_are(source, images, tmp_path, capsys):
    with zipfile.ZipFile(tmp_path / "yolo.pt", "w") as archive:
        archive.writestr("yolo/data.pkl", b"\x80\x02cultralytics.nn.tasks\nDetectionModel\n.")
    folder = huggingface_detector("detr", tmp_path / "detr")
    state_dict = torchvision_detector("fcos", tmp_path / "fcos.pth")
    stock = ["--config-file", TINY, "--weights"]
    for options, message in [
        (["--model", tmp_path / "yolo.pt"], "is an Ultralytics model"),
        ([*stock, tmp_path / "yolo.pt"], "give that file as --teacher"),
        ([*stock, folder / "model.safetensors"], "Of a Hugging Face model, give only its folder"),
        (["--model", folder / "model.safetensors"], f"--model {folder}"),
        ([*stock, folder], "give it as --model"),
        ([*stock, state_dict], "They are torchvision's"),
        (["--model", source], "holds weights alone"),
        (["--model", tmp_path / "nowhere"], "no folder at"),
        (["--model", "torchvision://fcos_small"], "needs your --weights"),
        (["--model", "torchvision://ssd300_vgg16", "--weights", state_dict], "is none of them"),
        (["--model", "torchvision://fasterrcnn_small", "--weights", state_dict], "they lack"),
        (["--model", "COCO-Detection/faster_rcnn_R_50_FPN_4x"], "faster_rcnn_R_50_FPN_"),
        ([], "Give either --model"),
    ]:
        run("predict", *options, "--images", images, "--output", tmp_path / "out", status=1)
        assert message in capsys.readouterr().err


def test_a_detectron2_model_loads_from_safetensors(source, images, tmp_path):
    save_file(weights_of(source), tmp_path / "w.safetensors")
    first, second = (
        sfod.predict(TINY, weights, images, tmp_path / weights.suffix[1:], draw=False).read_text()
        for weights in (source, tmp_path / "w.safetensors")
    )
    assert first == second


def test_a_config_file_needs_weights(images, tmp_path, capsys):
    with pytest.raises(SystemExit):
        run("predict", "--config-file", TINY, "--images", images, "--output", tmp_path)
    assert "--config-file needs --weights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("side", "accumulate", "parts"),
    [(512, 1, 1), (600, 1, 2), (800, 1, 4), (1200, 1, 4), (64, 2, 2)],
)
def test_a_cpu_trains_on_large_images_in_parts(side, accumulate, parts, images, tmp_path):
    settings = ["SFOD.TARGET", [str(images)], "SFOD.ACCUMULATE", accumulate]
    settings += ["INPUT.MIN_SIZE_TRAIN", [side], "SOLVER.IMS_PER_BATCH", 4]
    cfg, weights, classes = open_model(
        None, "default", settings, None, model_options("detr", tmp_path)[1]
    )
    learner = build_learner(cfg, load_model(cfg, weights))
    assert Updater(cfg, learner, build_method(cfg, open_domains(cfg, classes))).parts == parts


@pytest.mark.parametrize("kind", ["detr", "fasterrcnn"])
def test_its_frozen_norms_are_folded_unless_the_kernels_are_off(kind, tmp_path):
    options = model_options(kind, tmp_path)
    for fast in (True, False):
        settings = ["SFOD.FAST_KERNELS", fast]
        cfg, weights, _ = open_model(None, "", settings, *options[3:] or [None], options[1])
        folded = [x for x in load_model(cfg, weights).modules() if isinstance(x, FoldedNorm)]
        assert bool(folded) == fast
