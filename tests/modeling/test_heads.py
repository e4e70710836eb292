"""Heads and losses beyond one box head: cascades, masks, keypoints, and a subclass's own."""

import json
import math

import pytest
import torch
from detectron2.structures import Boxes
from stock_detectors import stock_detector
from support import ROOT, TINY, run, write

import sfod
from sfod.checkpoint.weights import load_model, read_weights
from sfod.config import adaptation_config, training_config
from sfod.modeling import Learner, Step
from sfod.modeling.adapters import RCNNPass
from sfod.modeling.build import build_plain


def load(files, method=""):
    cfg, _ = adaptation_config(files["config"], method, ["MODEL.DEVICE", "cpu"])
    return cfg, load_model(cfg, read_weights(str(files["weights"])))


def picture():
    return torch.rand(3, 64, 96, generator=torch.Generator().manual_seed(0)) * 255


def test_a_cascades_stages_are_those_of_detectron2(tmp_path):
    _, model = load(stock_detector("cascade", tmp_path)[2])
    for predictor in model.roi_heads.box_predictor:
        predictor.bbox_pred.bias.data.fill_(1), predictor.cls_score.bias.data.normal_()
    detector = RCNNPass(model, [picture()])
    best = detector.detections()[0].scores.max().item()
    rows = detector.rows(detector.sites(detector.windows, 99))
    assert rows.probs[:, :-1].max().item() == pytest.approx(best, abs=1e-5)
    sfod.losses.entropy(rows).backward()
    assert all(stage.cls_score.weight.grad.any() for stage in model.roi_heads.box_predictor)
    assert [stage.min_iou for stage in detector.stages(detector.candidates(1))] == [0.5, 0.6, 0.7]


def test_the_mask_loss_is_the_kl_divergence_from_the_start(tmp_path):
    cfg, model = load(stock_detector("mask", tmp_path)[2], "tent")
    predictor = model.roi_heads.mask_head.predictor
    predictor.weight.data.zero_(), predictor.bias.data.zero_()
    learner = Learner(cfg, model)
    predictor.bias.data.fill_(math.log(3))  # from 1/2 to 3/4 in every pixel
    losses = learner.head_distillation(Step(learner, [{"image": picture()}]))
    expected = 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(0.5 / 0.25)
    assert losses["loss_mask_distillation"].item() == pytest.approx(expected, rel=1e-4)


@pytest.mark.usefixtures("shallow")
@pytest.mark.parametrize("kind, head", [("mask", "mask"), ("keypoint", "keypoint")])
def test_masks_and_keypoints_stay_near_the_sources(kind, head, adapt, tmp_path, monkeypatch):
    _, state, files = stock_detector(kind, tmp_path)
    if kind == "mask":
        state["roi_heads.mask_head.predictor.weight"] *= 1000  # from masks of 1/2 everywhere
    torch.save(state, tmp_path / "start.pth")
    files["weights"] = tmp_path / "start.pth"
    image = sfod.data.images.read_image(next(iter(sfod.data.catalog.target_files("pacs/photo"))))
    write(tmp_path / "one/a.png", image.permute(1, 2, 0).numpy())
    image, boxes = image[:, ::3, ::3].flip(0), [Boxes(torch.tensor([[20.0, 10, 60, 50]]))]

    @torch.no_grad()
    def answer(weights):
        logits = RCNNPass(load(files | {"weights": weights})[1], [image]).dense_logits(boxes)[head]
        return logits if head == "mask" else logits.flatten(2).log_softmax(dim=2)

    def drift(output):
        settings = ["SOLVER.BASE_LR", 0.002, "SOLVER.MAX_ITER", 12, "SFOD.EMA", 0]
        folder = adapt(
            "--method", "mean_teacher", *settings, **files, images=tmp_path / "one", output=output
        )
        return (answer(folder / "model_final.pth") - answer(files["weights"])).abs().mean()

    held = drift("held")
    monkeypatch.setattr(Learner, "hold_unsupervised_heads", lambda self: None)
    assert held < 0.7 * drift("free")


SUBCLASS = """
import sfod
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from sfod.modeling.adapters import RCNNPass

@META_ARCH_REGISTRY.register()
class Penalised(GeneralizedRCNN):
    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            outputs["loss_penalty"] = self.roi_heads.box_head.fc1.bias.sum() + 100
        return outputs

@META_ARCH_REGISTRY.register()
class Inverted(GeneralizedRCNN):
    def preprocess_image(self, inputs):
        return super().preprocess_image([{"image": 255 - x["image"]} for x in inputs])

sfod.ADAPTERS.register("Penalised")(RCNNPass)
sfod.ADAPTERS.register("Inverted")(RCNNPass)
"""


def test_a_subclass_keeps_its_further_loss_or_is_refused(adapt, tmp_path, capsys):
    imports = [str(write(tmp_path / "subclass.py", SUBCLASS))]
    recipe = write(tmp_path / "mine.yaml", {"SFOD": {"RECIPE": "default", "IMPORTS": imports}})

    def config(name):
        return write(
            tmp_path / "own.yaml", {"_BASE_": str(TINY), "MODEL": {"META_ARCHITECTURE": name}}
        )

    adapted = adapt("--method", recipe, config=config("Penalised"))
    run("train", "--config-file", config("Penalised"), "OUTPUT_DIR", tmp_path / "trained")
    for folder, name in {
        adapted: "loss_pseudo_boxes_penalty",
        tmp_path / "trained": "loss_penalty",
    }.items():
        assert json.loads((folder / "metrics.json").read_text())[name] > 50
    adapt("--method", recipe, config=config("Inverted"), output="refused", status=1)
    assert "bypass its preprocess_image" in capsys.readouterr().err


def test_the_vgg_head_has_dropout_in_training_only():
    small = ["SFOD.BACKBONES.vgg16.widths", [4] * 5, "MODEL.ROI_BOX_HEAD.FC_DIM", 64]
    cfg = training_config(ROOT / "configs/soap_foggy_vgg16.yaml", [*small, "MODEL.DEVICE", "cpu"])
    head, pooled = build_plain(cfg).roi_heads.box_head, torch.rand(2, 4, 7, 7)
    assert not torch.equal(head(pooled), head(pooled))
    assert torch.equal(head.eval()(pooled), head(pooled))
    assert list(head.state_dict()) == ["fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"]
