"""Outside teachers: class matching, weights, the cache, and runs with them."""

import json
import shutil
from itertools import islice
from unittest import mock

import pytest
import torch
from detectron2.structures import Instances
from footage import Generated, write_coco
from support import TINY, changed, detections, run, trained_of, write

import sfod
from sfod.config import training_config
from sfod.data.catalog import target_files
from sfod.data.images import read_image
from sfod.data.loader import Loader, fit_to
from sfod.methods.default.agreement import consensus_ap
from sfod.methods.teachers import huggingface
from sfod.methods.teachers.class_matching import match_by_name, match_by_overlap, translate
from sfod.methods.teachers.detection_cache import cached_detections
from sfod.methods.teachers.huggingface import HuggingFaceTeacher
from sfod.methods.teachers.predictions import PredictionsTeacher
from sfod.methods.teachers.weighting import estimate_weights, fit_weights, fuse_weighted, recall
from sfod.modeling.fusion import unpack

A, B, C = [0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10]


def state_of(folder):
    return torch.load(folder / "resume.pth")["method"]


def calibration_of(folder):
    return state_of(folder)["teacher.outside._extra_state"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """40 labelled scenes, as (folder, COCO file)."""
    folder = tmp_path_factory.mktemp("scenes")
    write_coco(folder, islice(Generated().ordinary("target"), 40))
    return folder, next(folder.glob("*.json"))


@pytest.fixture
def oracle(scenes, tmp_path):
    """Predictions that equal the labels, under class names that the detector does not have."""
    coco = json.loads(scenes[1].read_text())
    for annotation in coco["annotations"]:
        annotation["score"] = 1
    for category in coco["categories"]:
        category["name"] = f"<b>{category['name'][::-1]}"
    return write(tmp_path / "oracle.json", coco)


def test_names_match_across_spellings():
    assert match_by_name(["N/A", "Person", "bicycle"], ["bike", "rider", "pedestrian"]) == {
        2: 0,
        1: 2,
    }


def test_several_classes_match_one_by_overlap():
    own = [detections([*A, 0.9, 0], [*B, 0.9, 0], [*C, 0.9, 1])] * 3
    theirs = [detections([*A, 0.9, 5], [*B, 0.9, 6], [*C, 0.9, 7], [60, 0, 70, 9, 0.9, 8])] * 3
    assert match_by_overlap(own, theirs, {}) == {5: 0, 6: 0, 7: 1}
    assert match_by_overlap(own, theirs, {5: 0}) == {7: 1}  # class 0 has its match by name
    assert match_by_overlap(own[:2], theirs[:2], {}) == {}
    assert translate(theirs[0], {5: 0, 7: 1}).pred_classes.tolist() == [0, 1]


def test_an_ambiguous_or_mostly_unrelated_class_is_no_match():
    own = [detections([*A, 0.9, 0], [*B, 0.9, 1])] * 4
    assert match_by_overlap(own, [detections([*A, 0.9, 5], [*B, 0.9, 5])] * 4, {}) == {}
    assert match_by_overlap(own, [detections([*A, 0.9, 5], *[[*C, 0.9, 5]] * 5)] * 4, {}) == {}


def test_a_class_that_fits_a_rare_class_better_is_not_merged_into_a_common_one():
    """The teacher calls a tenth of the user's cars trucks, and all of the user's few trucks."""
    car, truck = detections([*A, 0.9, 0]), detections([*A, 0.9, 1])
    their_car, their_truck = detections([*A, 0.9, 5]), detections([*A, 0.9, 6])
    own, theirs = [car] * 100 + [truck] * 4, [their_car] * 90 + [their_truck] * 14
    assert match_by_overlap(own, theirs, {}) == {5: 0}
    assert match_by_overlap(own[:100], theirs[:100], {}) == {5: 0, 6: 0}


def test_recall_is_shrunk_towards_all_classes():
    reference = [detections([*A, 1, 0], [*B, 1, 0], [*C, 1, 1], [*C, 0.4, 0])]
    found = [detections([*A, 0.8, 0], [*C, 0.9, 0])]
    overall = 0.8 / 4
    expected = [(0.8 + 3 * overall) / 5, 3 * overall / 4, overall]
    assert torch.hstack(recall(found, reference, 3)).tolist() == pytest.approx([*expected, overall])


def test_a_teacher_counts_as_far_as_it_is_credible_and_knows_more():
    own = [detections([*A, 1, 0], [*C, 1, 1])] * 1000

    def weights(*rows):
        return estimate_weights(own, [detections(*rows)] * 1000, [0], 2).tolist()

    assert weights([*A, 1, 0], [*B, 1, 0]) == pytest.approx([1.5 * 1 * 0.5 * 0.5, 0], abs=1e-3)
    assert weights([*A, 1, 0], [*B, 1, 0], [*C, 1, 0]) == pytest.approx([0.45, 0])
    assert weights([*A, 1, 0]) == [0, 0]  # it adds nothing
    assert weights([*B, 1, 0]) == [0, 0]  # it misses what the detector is sure of
    assert weights() == [0, 0]


def test_labels_move_the_weight_towards_whoever_is_right():
    own, theirs = detections([*A, 0.9, 0]), detections([*B, 0.8, 0])

    def weight(right):
        truth = Instances((100, 100), gt_boxes=right.pred_boxes, gt_classes=right.pred_classes)
        return fit_weights([(own, theirs, truth)] * 30, [0], torch.tensor([0.58, 0])).tolist()

    # The teacher's box outranks the detector's from the weight 0.9 / 1.7 = 0.53 on.
    assert weight(theirs) == pytest.approx([(0.6 + 0.58) / 2, 0])
    assert weight(own) == pytest.approx([(0.5 + 0.58) / 2, 0])


def test_fusion_weighs_scores_and_boxes_by_class():
    own = detections([*A, 0.5, 0], [*B, 0.6, 1])
    theirs = detections([2, 0, 12, 10, 1, 0], [22, 0, 32, 10, 1, 1], [*C, 1, 1])
    fused = fuse_weighted(own, [theirs], torch.tensor([[0.2, 0]]))
    assert fused.scores.tolist() == pytest.approx([0.6, 0.6])
    lefts = dict(zip(fused.pred_classes.tolist(), fused.pred_boxes.tensor[:, 0].tolist()))
    assert lefts == pytest.approx({0: 2 * 0.2 / 0.6, 1: 20})
    both = fuse_weighted(own[:1], [theirs[:1], theirs[:0]], torch.tensor([[0.5], [0.5]]))
    assert both.scores.tolist() == pytest.approx([(0.5 + 1) / 3])


def test_a_teacher_counts_less_where_the_detector_sees_another_class():
    own = detections([*A, 0.9, 0], [*A, 0.1, 1], [*B, 0.3, 0], [*B, 0.6, 1])
    theirs = detections([*A, 1, 1], [*B, 1, 1], [*C, 1, 1])
    fused = fuse_weighted(own, [theirs], torch.tensor([[0, 0.5]]))
    # On A its score becomes 1 - (0.9 - 0.1). On B the detector agrees, and on C it sees nothing.
    assert fused.scores[fused.pred_classes == 1].tolist() == pytest.approx([0.8, 0.5, 0.15])


def test_detections_are_cached_by_pixels_and_teacher(detr, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    teacher = HuggingFaceTeacher("cpu", str(detr), short_side=64)
    image = torch.zeros(3, 40, 80, dtype=torch.uint8)
    with mock.patch.object(teacher, "detect_batch", wraps=teacher.detect_batch) as detect:
        for name in ("a.jpg", "renamed.jpg"):
            (found,) = cached_detections(teacher, [image], [name])
            assert found.pred_boxes.tensor.tolist() == [[20, 10, 60, 30]]
            assert teacher.classes[found.pred_classes] == "Bus"
        next(tmp_path.rglob("*.npy")).write_bytes(b"damaged")
        assert len(cached_detections(teacher, [image], ["a.jpg"])[0]) == 1
        cached_detections(teacher, [image + 1], ["a.jpg"])
        both = cached_detections(teacher, [image[:, :20], image], ["top.jpg", "a.jpg"])
        assert [x.pred_boxes.tensor.tolist() for x in both] == [
            [[20, 5, 60, 15]],
            [[20, 10, 60, 30]],
        ]
        assert [call.args[1] for call in detect.call_args_list] == [
            ["a.jpg"],
            ["a.jpg"],
            ["a.jpg"],
            ["top.jpg"],
        ]
    assert HuggingFaceTeacher("cpu", str(detr), short_side=64).fingerprint == teacher.fingerprint
    assert HuggingFaceTeacher("cpu", str(detr), short_side=96).fingerprint != teacher.fingerprint


def test_a_file_has_no_opinion_on_images_that_it_leaves_out(tmp_path):
    label = {"category": "car", "score": 0.5, "box2d": {"x1": 1, "y1": 2, "x2": 3, "y2": 4}}
    frames = [{"name": f"{name}.jpg", "labels": [label] * n} for name, n in zip("abz", (1, 0, 1))]
    teacher = PredictionsTeacher(
        ["x/a.jpg", "x/b.jpg", "x/c.jpg"], write(tmp_path / "p.json", frames)
    )
    found = [teacher.detect(torch.zeros(3, 9, 9), f"x/{name}.jpg") for name in "abc"]
    assert found[0].scores.tolist() == [0.5] and len(found[1]) == 0 and found[2] is None


def test_a_better_teacher_improves_the_labels(adapt, sound, scenes, oracle, capsys):
    common = {"weights": sound, "images": scenes[0]}
    alone = adapt("--teacher", "none", output="alone", **common)
    taught = adapt("--teacher", oracle, **common)
    assert calibration_of(alone) == {}
    assert "<b>rac (by overlap)" in capsys.readouterr().out
    assert "&lt;b&gt;rac (by overlap)" in (taught / "report.html").read_text()
    loader = Loader(training_config(TINY), target_files(str(scenes[0])))
    truth = PredictionsTeacher(loader.files, oracle)

    def label_quality(folder):
        labels = unpack(state_of(folder)["teacher._extra_state"]["sample_labels"])
        true = []
        for index, found in labels.items():
            boxes = truth.detect(read_image(loader.files[index]), loader.files[index])
            named = match_by_name(
                [x[:2:-1] for x in truth.classes], ["person", "car", "truck", "bus"]
            )
            true.append(fit_to(translate(boxes, named), found.image_size, []))
        return consensus_ap(list(labels.values()), true, [1] * len(true))

    assert label_quality(taught) > label_quality(alone) + 10


def test_the_default_teacher_votes_and_stays_for_a_resume(
    adapt, detr, tmp_path, monkeypatch, capsys
):
    folder = tmp_path / "default"
    monkeypatch.setattr(huggingface, "DEFAULT_MODEL", str(folder))
    folder.mkdir()
    adapt(output="without")
    assert "Going on without that teacher" in capsys.readouterr().out
    shutil.copytree(detr, folder, dirs_exist_ok=True)
    assert calibration_of(adapt("--resume", "SOLVER.MAX_ITER", 4, output="without")) == {}

    capsys.readouterr()
    assert calibration_of(adapt())["huggingface"]["matches"] == {1: 3}
    assert (
        f"Teachers: the detector's own views, its EMA teacher, {folder}." in capsys.readouterr().out
    )
    (folder / "model.safetensors").unlink()
    adapt("--resume", "SOLVER.MAX_ITER", 4, status=1)
    assert "is needed to resume" in capsys.readouterr().err


def test_a_teacher_that_knows_nothing_changes_nothing(adapt, detr):
    named = ["--method", "foundation", "SFOD.METHOD.guarded.foundation", detr]
    with_it = adapt(*named)
    assert not any(calibration_of(with_it)["huggingface"]["weights"])
    without = adapt("--method", "default", "--teacher", "none", output="without")
    assert not changed(trained_of(with_it), trained_of(without))


def test_a_teacher_runs_on_a_gpu(adapt, gpu, detr, sound, scenes, oracle, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    teachers = ["--teacher", detr, "--teacher", oracle, "SFOD.TEACHERS.huggingface.short_side", 64]
    few = ["--labels", f"{scenes[1]}[:20%]", "SFOD.METHOD.guarded.sample", 8]
    with gpu():
        folder = adapt(*teachers, *few, weights=sound, images=scenes[0])
    assert any(calibration_of(folder)["predictions"]["weights"])


def test_your_own_teacher(adapt):
    class Fixed(sfod.Teacher):
        name, classes = "fixed", ("truck",)

        def detect(self, image, file_name):
            return detections([*A, 1, 0])

    with mock.patch.dict(sfod.TEACHERS, fixed=Fixed):
        for index, naming in enumerate((["--teacher", "fixed"], ["SFOD.TEACHERS.fixed", "{}"])):
            assert calibration_of(adapt(*naming, output=str(index)))["fixed"]["matches"] == {0: 2}


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--teacher", "missing.json"], "missing.json"),
        (["--teacher", TINY.parent], "The teacher cannot be had"),
        (["--teacher", "none", "--teacher", "a.json"], "contradicts"),
        (["--teacher", "a.json", "--teacher", "b.json"], "b.json is a second"),
        (["--teacher", "a.json", "--method", "tent"], "Only the default method takes --teacher"),
        (
            ["--labels", "cityscapes_val", "--method", "adabn"],
            "Only the default method takes --labels",
        ),
    ],
)
def test_refusals(adapt, arguments, message, tmp_path, capsys):
    adapt(*arguments, status=1)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "key, value, message",
    [("score", 87, "between 0 and 1"), ("file_name", "other.png", "no detection on any target")],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, key, value, message):
    image = {"id": 1, "file_name": "a.png"} | {key: value}
    box = {"image_id": 1, "category_id": 1, "bbox": A, "score": 1} | {key: value}
    coco = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "car"}]}
    with pytest.raises(sfod.SfodError, match=message):
        PredictionsTeacher(["a.png"], write(tmp_path / "p.json", coco))


def test_the_output_of_predict_teaches(adapt, sound, fog, tmp_path):
    model = ["--config-file", TINY, "--weights", sound]
    run("predict", *model, "--images", fog, "--output", tmp_path / "p", "--no-draw")
    matches = calibration_of(adapt("--teacher", tmp_path / "p/predictions.json"))["predictions"]
    assert matches["matches"] and not matches["by_overlap"]
