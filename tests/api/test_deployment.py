"""From footage to a deployed detector: the verdict's file, the report, export, and a notebook."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import islice
from urllib.parse import unquote

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from footage import Generated, write_coco
from stock_detectors import stock_detector
from support import TINY, changed, run, weights_of, write, write_video

import sfod
from sfod.deployment.formats import FORMATS
from sfod.deployment.verification import verify

NAMES = ["<b>person", "</script>car", "truck", "bus"]
BRIEF = {"SOLVER.MAX_ITER": 2, "SFOD.SURVEY_IMAGES": 16}


@pytest.fixture(scope="module")
def fog_frames():
    return [shot.pixels // 4 + 150 for shot in islice(Generated().ordinary("train"), 75)]


@pytest.fixture(scope="module")
def adapted(sound, fog_frames, tmp_path_factory):
    """A run on a foggy video, without labels."""
    folder = tmp_path_factory.mktemp("adapted")
    video = write_video(folder / "fog.mp4", fog_frames)
    return sfod.adapt(TINY, sound, video, folder / "out", classes=NAMES, overrides=BRIEF)


def test_a_large_gain_is_deployed_on_an_estimate(adapted):
    folder = adapted.weights.parent
    verdict = json.loads((folder / "verdict.json").read_text())
    assert verdict == vars(adapted.verdict) and list(verdict["thresholds"]) == NAMES
    assert (verdict["decision"], verdict["basis"]) == ("deploy", "estimate")
    assert 10 < verdict["interval"][0] < verdict["gain"] < verdict["interval"][1]
    guard = torch.load(folder / "resume.pth")["guard"]
    held_out, trained = (
        {i // 3 for i in x} for x in (guard["sample"]["held_out"], guard["trainable"])
    )
    assert len(held_out) == 5 and not held_out & trained  # in stretches of three frames


def test_labels_decide_against_a_ruined_model(sound, tmp_path):
    write_coco(tmp_path / "val", islice(Generated().ordinary("val"), 30))
    ruin = BRIEF | {"SFOD.GUARD": False, "SFOD.EMA": 0, "SOLVER.BASE_LR": 0.3}
    images = sorted((tmp_path / "val/images").iterdir())[:8]
    result = sfod.adapt(
        TINY, sound, images, tmp_path / "out", dataset=tmp_path / "val", overrides=ruin
    )
    (scores,), verdict = result.values(), result.verdict
    assert (verdict.decision, verdict.basis) == ("keep_source", "labels")
    counted = [name for name, figures in verdict.classes.items() if figures["counts"]]
    gains = [scores["per_class_AP50"][x] - scores["source"]["per_class_AP50"][x] for x in counted]
    assert verdict.gain == pytest.approx(np.mean(gains), abs=0.01)


def test_a_notebook_adapts_again_from_objects_and_keeps_the_lineage(adapted, fog, tmp_path):
    cfg = get_cfg()
    cfg.merge_from_file(str(adapted.weights.with_name("detectron2.yaml")))
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.7
    before = {key: value.clone() for key, value in adapted.model.state_dict().items()}
    again = sfod.adapt(
        cfg, adapted.model, [fog], tmp_path, "adabn", overrides={"SFOD.GUARD": False}
    )
    assert not changed(before, adapted.model.state_dict())
    assert changed(before, again.model.state_dict())
    assert [x["method"] for x in torch.load(again.weights)["lineage"]] == ["", "default", "adabn"]
    assert again.verdict.decision == "unsure"
    assert again.verdict.thresholds == dict.fromkeys(NAMES, 0.7)


def test_python_starts_processes_and_hands_back_their_error(sound, tmp_path):
    with pytest.raises(sfod.SfodError, match="Cannot find"):
        sfod.adapt(TINY, weights_of(sound), tmp_path / "no", tmp_path / "out", num_gpus=2)


def test_stock_detectron2_runs_the_result(adapted, fog_frames):
    cfg = get_cfg()
    cfg.merge_from_file(str(adapted.weights.with_name("detectron2.yaml")))
    predictor, image = DefaultPredictor(cfg), torch.from_numpy(fog_frames[0]).permute(2, 0, 1)
    with torch.no_grad():
        stock, own = (
            x([{"image": image}])[0]["instances"] for x in (predictor.model, adapted.model)
        )
    assert len(own) and stock.scores.tolist() == pytest.approx(own.scores.tolist(), abs=1e-3)


ALONE = """
import sys
sys.modules.update(dict.fromkeys(["sfod", "detectron2", "torch"]))
import numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["scores"], {"image": numpy.load(sys.argv[2])})[0].tolist())
"""


def test_the_onnx_file_runs_alone_with_the_runs_thresholds(adapted, fog_frames, tmp_path, capsys):
    config = adapted.weights.with_name("detectron2.yaml")
    model = ["--config-file", config, "--weights", adapted.weights, "--output", tmp_path]
    run("export", *model, "--format", "onnx")
    assert (
        json.loads((tmp_path / "model.json").read_text())["thresholds"]
        == adapted.verdict.thresholds
    )
    image = fog_frames[0][3:, 5:].transpose(2, 0, 1).astype(np.float32)
    np.save(tmp_path / "image.npy", image)
    command = [sys.executable, "-c", ALONE, tmp_path / "model.onnx", tmp_path / "image.npy"]
    scores = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    with torch.no_grad():
        wanted = adapted.model([{"image": torch.from_numpy(image)}])[0]["instances"].scores
    assert scores and scores == pytest.approx(wanted.tolist(), abs=1e-3)
    run("export", *model, "--format", "onnx", status=1)
    assert "already holds an export" in capsys.readouterr().err


@pytest.mark.usefixtures("shallow")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kind", ["mask", "cascade", "retinanet"])
def test_other_detectors_export(kind, format, tmp_path):
    _, _, files = stock_detector(kind, tmp_path)
    path = sfod.export(files["config"], files["weights"], format, tmp_path / "out")
    boxes, scores, classes = FORMATS[format].open(path.read_bytes())(torch.rand(3, 75, 131) * 255)
    assert len(boxes) == len(scores) == len(classes) and (boxes[:, 3] <= 75).all()


def test_an_export_that_differs_is_refused(adapted, fog_frames):
    def shifted(image):
        found = adapted.model([{"image": image}])[0]["instances"]
        return found.pred_boxes.tensor + 1, found.scores, found.pred_classes

    with pytest.raises(sfod.SfodError, match="differs from the PyTorch model"):
        verify(adapted.model, shifted, [torch.from_numpy(fog_frames[0]).permute(2, 0, 1)])


USER = """<script>
const count = (selector) => document.querySelectorAll(selector).length;
function set(id, value) {
  document.getElementById(id).value = value;
  document.getElementById(id).dispatchEvent(new Event("input", {bubbles: true}));
  return count(".box.gained");
}
const seen = {gained: [count(".box.gained"), set("threshold", 0.1), set("class", 1)]};
seen.captions = [...document.querySelectorAll(".box span")].map((x) => x.textContent.split(":")[0]);
const frame = document.querySelector(".frame");
frame.click();
seen.zoom = frame.scrollWidth / frame.clientWidth;
seen.first = document.querySelector("h2").textContent;
seen.bold = count("b");
document.title = encodeURIComponent(JSON.stringify(seen));
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_report_works_in_a_browser(adapted, tmp_path):
    page = adapted.weights.with_name("report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:)', page)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    address = write(tmp_path / "report.html", page + USER).as_uri()
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", address]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(unquote(re.search("<title>(.*?)</title>", shown)[1]))
    at_first, at_a_low_threshold, of_one_class = seen["gained"]
    assert 0 < at_first < at_a_low_threshold > of_one_class > 0
    assert set(seen["captions"]) == {"</script>car"} and not seen["bold"]
    assert seen["zoom"] == pytest.approx(3, abs=0.2) and seen["first"] == "Deploy the adapted model"
