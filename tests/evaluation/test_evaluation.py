import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pytest import approx
from support import TINY, blank, results_of, run, voc_xml, write

from sfod.data import open_dataset
from sfod.data.classes import Labels
from sfod.data.dataset import DictDataset
from sfod.evaluation import SCORERS, Detections, DetectionScorer


def found(*rows):
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def scorer(*frames):
    dicts = [{"file_name": str(i), "annotations": boxes} for i, boxes in enumerate(frames)]
    return DetectionScorer(Labels(DictDataset(dicts), ["a", "b"]))


def test_average_precision_by_hand():
    truth = [{"bbox": [0, 0, 10, 10], "category": "a"}, {"bbox": [20, 0, 30, 10], "category": "a"}]
    crowd = {"bbox": [50, 50, 99, 99], "category": "a", "iscrowd": 1}
    first = found(
        [60, 60, 70, 70, 0.95, 0],
        [0, 0, 10, 10, 0.9, 0],
        [20, 0, 30, 6.2, 0.5, 0],
        [0, 0, 5, 5, 1, 1],
    )
    # The empty frame's false alarm ranks between the hits: precision 1 to half recall, then 2/3.
    figures = scorer([*truth, crowd], []).score([first, found([0, 0, 9, 9, 0.7, 0])])
    assert figures["AP50"] == approx(100 * (51 + 50 * 2 / 3) / 101)
    assert figures["AP50_voc07"] == approx(100 * (6 + 5 * 2 / 3) / 11)
    assert figures["AP75"] == approx(100 * 51 / 101)
    assert figures["AP"] == approx(0.3 * figures["AP50"] + 0.7 * figures["AP75"])
    assert list(figures["per_class_AP50"]) == ["a"]
    assert scorer(truth).score([found()])["AP"] == 0


def test_a_difficult_object_excuses_one_detection_on_it(tmp_path):
    write(tmp_path / "a.png", blank())
    write(tmp_path / "a.xml", voc_xml(("a", 1, 1, 10, 10, 0), ("a", 21, 21, 60, 60, 1)))
    score = DetectionScorer(Labels(open_dataset(str(tmp_path)), ["a"])).score
    hit, on_it, inside = [0, 0, 10, 10, 0.5, 0], [20, 20, 60, 60, 0.9, 0], [22, 22, 26, 26, 0.9, 0]
    assert score([found(hit, on_it)])["AP50"] == approx(100)
    assert score([found(hit, inside)])["AP50"] == approx(50)


def test_bdd_daytime_leaves_trains_out():
    labels = Labels(
        open_dataset("bdd100k_daytime_val"), ["car", "train"], {"bus": "train", "truck": "train"}
    )
    assert list(DetectionScorer(labels).score([found()] * 3)["per_class_AP50"]) == ["car"]


def test_agrees_with_pycocotools(tmp_path):
    random = np.random.default_rng(0)
    truth = [
        {
            "id": i + 1,
            "image_id": i % 9,
            "category_id": 5 + i % 2,
            "area": 1,
            "iscrowd": int(i % 7 == 0),
            "bbox": random.uniform(10, 60, 4).tolist(),
        }
        for i in range(120)
    ]
    guesses = [
        t | {"bbox": (t["bbox"] + random.normal(0, 2, 4)).tolist(), "score": random.random()}
        for t in truth[:100] * 2
    ]
    images = [{"id": i, "file_name": f"{i}.jpg"} for i in range(10)]
    content = {
        "images": images,
        "annotations": truth,
        "categories": [{"id": 5, "name": "a"}, {"id": 6, "name": "b"}],
    }
    labels, guessed = (
        write(tmp_path / "truth.json", content),
        write(tmp_path / "guesses.json", guesses),
    )
    run("evaluate", "--dataset", labels, "--predictions", guessed, "--output", tmp_path)
    coco = COCO(labels)
    reference = COCOeval(coco, coco.loadRes(guesses), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    result = results_of(tmp_path)[str(labels)]
    assert [result[key] for key in ("AP", "AP50", "AP75")] == approx(100 * reference.stats[:3])


def test_scalabels_scoring_case(real, tmp_path):
    case = real / "data/formats/bdd_scoring"
    run(
        "evaluate",
        "--dataset",
        case / "ground_truth.json",
        "--predictions",
        case / "predictions.json",
        "--output",
        tmp_path,
    )
    (result,) = results_of(tmp_path).values()
    assert [round(result[key], 4) for key in ("AP", "AP50", "AP75")] == [34.0294, 55.3239, 34.9387]


def test_predictions_score_as_the_model_does(sound, data, tmp_path):
    model = ["--config-file", TINY, "--weights", sound]
    run("predict", *model, "--images", data / "bdd100k/images/100k/val", "--output", tmp_path / "p")
    run("evaluate", *model, "--dataset", "bdd100k_val", "--output", tmp_path / "a")
    run(
        "evaluate",
        "--predictions",
        tmp_path / "p/predictions.json",
        "--dataset",
        "bdd100k_val",
        "--output",
        tmp_path / "b",
    )
    direct, by_file = (results_of(tmp_path / name)["bdd100k_val"]["AP50"] for name in "ab")
    assert direct > 0 and by_file == approx(direct, abs=0.01)
    assert len(list((tmp_path / "p/images").iterdir())) == 4
    assert len(COCO(tmp_path / "p/predictions.json").imgs) == 4


def test_accuracy():
    labels = Labels(
        DictDataset([{"file_name": "", "category": name} for name in "aaab"]), ["b", "c", "a"]
    )
    accuracy = SCORERS["classification"](labels)
    outputs = [{"logits": torch.eye(3)[index]} for index in (2, 2, 1, 0)]
    figures = accuracy.score(list(map(accuracy.digest, labels.frames, outputs)))
    assert (figures["accuracy"], figures["mean_class_accuracy"]) == approx(
        (75, 100 * (1 + 2 / 3) / 2)
    )


def test_mean_iou(tmp_path):
    write(tmp_path / "images/a.png", blank(1, 5))
    write(tmp_path / "masks/a.png", np.array([[0, 0, 1, 1, 255]], np.uint8))
    labels = Labels(open_dataset(str(tmp_path), "segmentation"), ["a", "b", "c"])
    iou, output = (
        SCORERS["segmentation"](labels),
        {"sem_seg": torch.eye(3)[[0, 1, 1, 2, 0]].T[:, None]},
    )
    figures = iou.score([iou.digest(labels.frames[0], output)])
    assert figures["per_class_IoU"] == approx({"a": 50, "b": 100 / 3})
    assert figures["mIoU"] == approx(125 / 3)
    with pytest.raises(Exception, match="holds the value 1, but the model has 1 classes"):
        Labels(labels.dataset, ["a"]).mask(labels.frames[0])
