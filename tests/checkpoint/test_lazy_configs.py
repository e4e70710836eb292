"""detectron2's LazyConfigs and its model zoo."""

import os
from importlib.util import find_spec

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.modeling.meta_arch import fcos
from detectron2.utils.file_io import PathManager
from fvcore.nn import sigmoid_focal_loss
from stock_detectors import stock_detector
from support import SHRINK, changed, run, trained_of, write

import sfod
from sfod.api.inputs import open_model
from sfod.checkpoint.model_zoo import find_in_zoo
from sfod.checkpoint.weights import load_model
from sfod.modeling.build import adapter_for

MODELS = find_in_zoo("COCO-Detection/faster_rcnn_R_50_FPN_1x")[0].parents[1] / "common"
HEADER = f"""
from detectron2.config import LazyCall as L, LazyConfig
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.layers import ShapeSpec
from detectron2.modeling.backbone import BottleneckBlock, ResNet

model = LazyConfig.load("{MODELS}/models/%s.py").model
model.pixel_std = [57.0] * 3
dataloader = LazyConfig.load("{MODELS}/data/coco.py").dataloader
dataloader.test.mapper.augmentations = [L(ResizeShortestEdge)(short_edge_length=64, max_size=128)]
"""
RESNET = """
model.backbone.out_channels = 32
model.backbone.bottom_up.stem.out_channels = 8
model.backbone.bottom_up.stages = [
    L(ResNet.make_stage)(
        block_class=BottleneckBlock, num_blocks=1, stride=min(x, 2), norm="FrozenBN",
        in_channels=8 * x, out_channels=8 * x + 8, bottleneck_channels=4,
    )
    for x in (1, 2, 3, 4)
]
"""
RCNN = """
model.roi_heads.update(num_classes=3, batch_size_per_image=16)
model.roi_heads.box_head.update(input_shape=ShapeSpec(channels=32, height=7, width=7), fc_dims=[16])
model.roi_heads.box_predictor.input_shape = ShapeSpec(channels=16)
model.proposal_generator.head.in_channels = 32
model.proposal_generator.post_nms_topk = (16, 16)
del model.roi_heads.mask_in_features, model.roi_heads.mask_pooler, model.roi_heads.mask_head
"""
DENSE = """
model.num_classes = 3
model.backbone.out_channels = 64
model.backbone.top_block.in_channels = 64 if "FCOS" in str(model._target_) else 40
model.head.update(input_shape=[ShapeSpec(channels=64)] * 5, conv_dims=[64], prior_prob=0.3)
if "FCOS" in str(model._target_):  # detectron2 0.6 cannot build this head with "GN"
    model.head.norm = ""
"""
VIT = """
model.backbone.update(out_channels=32, square_pad=128)
model.backbone.net.update(img_size=128, embed_dim=16, depth=2, num_heads=2, window_size=4)
model.roi_heads.box_head.conv_dims = [32]
"""
CONFIGS = {
    "rcnn": HEADER % "mask_rcnn_fpn" + RESNET + RCNN,
    "retinanet": HEADER % "retinanet" + RESNET + DENSE,
    "fcos": HEADER % "fcos" + RESNET + DENSE,
    "vitdet": HEADER % "mask_rcnn_vitdet" + RCNN + VIT,
}
BRIEF = ["SFOD.LABELER.threshold.score", 0.1, "SFOD.METHOD.consensus.sample", 2]
BRIEF += ["SFOD.METHOD.consensus.gains", [], "SFOD.SURVEY_IMAGES", 2, "SOLVER.MAX_ITER", 1]


def lazy_detector(kind, folder, dumped=False):
    """The model as detectron2 builds it, and its files."""
    if kind == "vitdet" and not find_spec("detectron2.modeling.backbone.vit"):
        pytest.skip("this detectron2 has no ViTDet")
    config = write(folder / "model.py", CONFIGS[kind])
    torch.manual_seed(0)
    model = instantiate(LazyConfig.load(str(config)).model).eval()
    torch.save({"model": model.state_dict()}, folder / "w.pth")
    if dumped:
        LazyConfig.save(LazyConfig.load(str(config)), str(config := folder / "config.yaml"))
    return model, {"config": config, "weights": folder / "w.pth"}


@pytest.mark.parametrize("dumped", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_its_detections_are_those_of_detectron2(kind, dumped, tmp_path):
    stock, files = lazy_detector(kind, tmp_path, dumped)
    cfg, weights, _ = open_model(files["config"], "", [], files["weights"], for_display=True)
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MIN_SIZE_TRAIN) == (64, (64,))
    model, image = load_model(cfg, weights), torch.rand(3, 64, 96) * 255
    with torch.no_grad():
        wanted = stock([{"image": image}])[0]["instances"]
        found = model([{"image": image}])[0]["instances"]
        (in_a_pass,) = adapter_for(cfg)(model, [image]).detections()
    assert len(wanted)
    for own in (found, in_a_pass[in_a_pass.pred_boxes.nonempty()]):
        torch.testing.assert_close(own.scores, wanted.scores, atol=1e-4, rtol=0)
        distances = torch.cdist(own.pred_boxes.tensor, wanted.pred_boxes.tensor, p=float("inf"))
        assert distances.amin(dim=0).median() < 0.01


@pytest.mark.parametrize("kind", CONFIGS)
def test_it_adapts_on_a_gpu_resumes_and_loads_in_detectron2(
    gpu, kind, adapt, data, tmp_path, monkeypatch
):
    # The simulated GPU cannot follow a tensor through TorchScript.
    monkeypatch.setattr(fcos, "sigmoid_focal_loss_jit", sigmoid_focal_loss)
    stock, files = lazy_detector(kind, tmp_path)
    before = {key: value.clone() for key, value in stock.state_dict().items()}
    files["images"] = data / "bdd100k/images/100k/val"
    with gpu():
        adapt(*BRIEF, **files)
    folder = adapt(*BRIEF, "SOLVER.MAX_ITER", 2, "--resume", **files)
    assert torch.load(folder / "resume.pth")["failed_steps"] == 0
    DetectionCheckpointer(stock).load(str(folder / "model_final.pth"))
    assert not changed(stock.state_dict(), trained_of(folder))
    assert any("backbone" in key for key in changed(before, stock.state_dict()))


def test_fcos_exports(tmp_path):
    _, files = lazy_detector("fcos", tmp_path)
    assert sfod.export(*files.values(), "onnx", tmp_path / "out").stat().st_size


@pytest.mark.parametrize(
    "model",
    [
        "{_target_: os.mkdir, path: RAN}",
        "{_target_: !!python/name:os.mkdir '', path: RAN}",
        "{_target_: torch.nn.Identity, x: !!python/object/apply:os.mkdir [RAN]}",
        "{_target_: torch.nn.modules.module.torch.save, obj: 1, f: RAN}",
        "{_target_: detectron2.config.LazyConfig.save, cfg: {}, filename: RAN}",
        "{_target_: '${name}', path: RAN}\nname: os.mkdir",
        "{_target_: {_target_: torch.nn.Identity}, path: RAN}",
    ],
)
def test_a_dump_runs_no_code(model, adapt, tmp_path, capsys):
    text = f"model: {model}".replace("RAN", str(tmp_path / "ran"))
    adapt(config=write(tmp_path / "config.yaml", text), status=1)
    assert "class" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("option", "text"),
    [
        ("--config-file", "SFOD: {MODEL: CODE}"),
        ("--method", "TASKS: {detection: {SFOD: {MODEL: CODE}}}"),
        ("--method", "TASKS: {detection: {SFOD: '{MODEL: CODE}'}}"),
    ],
)
def test_a_yaml_file_cannot_name_a_py_config(adapt, tmp_path, capsys, option, text):
    code = write(tmp_path / "model.py", f"import os; os.mkdir({str(tmp_path / 'ran')!r})")
    adapt(option, write(tmp_path / "file.yaml", text.replace("CODE", str(code))), status=1)
    assert "would run the code" in capsys.readouterr().err and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("text", ["SFOD: '{EMA: 0}'", "TASKS: [detection]"])
def test_a_recipes_sections_must_be_mappings(adapt, tmp_path, capsys, text):
    adapt("--method", write(tmp_path / "recipe.yaml", text), status=1)
    assert "must hold a mapping" in capsys.readouterr().err


def test_a_dump_may_name_an_imported_class(tmp_path):
    _, files = lazy_detector("retinanet", tmp_path, dumped=True)
    text = files["config"].read_text().replace("detectron2.modeling.backbone.BasicStem", "own.Stem")
    write(files["config"], text)
    with pytest.raises(sfod.SfodError, match="name its module in SFOD"):
        open_model(files["config"], "", [], files["weights"])
    code = "from detectron2.modeling.backbone import BasicStem\nclass Stem(BasicStem): pass"
    imports = ["SFOD.IMPORTS", str(write(tmp_path / "own.py", code))]
    cfg, weights, _ = open_model(files["config"], "", imports, files["weights"])
    assert type(load_model(cfg, weights).backbone.bottom_up.stem).__name__ == "Stem"


def test_a_zoo_name_brings_its_config_weights_and_classes(data, tmp_path, monkeypatch):
    stock_detector("fpn", tmp_path)
    asked, local = [], PathManager.get_local_path

    def download(path, **options):
        if "://" not in os.fspath(path):
            return local(path, **options)
        asked.append(path)
        return str(tmp_path / "zoo.pkl")

    monkeypatch.setattr(PathManager, "get_local_path", download)
    name = "COCO-Detection/faster_rcnn_R_50_FPN_3x"
    cfg, _, classes = open_model(None, "", [], name=f"{name}.yaml")
    assert asked == [f"detectron2://{name}/137849458/model_final_280758.pkl"]
    assert classes[:3] == ["person", "bicycle", "car"] and cfg.MODEL.RESNETS.DEPTH == 50

    smaller = [x for pair in SHRINK.items() if pair[0].startswith("MODEL") for x in pair]
    smaller += ["MODEL.ROI_HEADS.NUM_CLASSES", 3, "INPUT.MIN_SIZE_TEST", 64]
    images = ["--images", data / "bdd100k/images/100k/val/0.jpg", "--no-draw"]
    run("predict", "--model", name, *images, "--output", tmp_path / "out", *smaller)
    assert (tmp_path / "out/predictions.json").exists()
