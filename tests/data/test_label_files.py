"""Label files as tools really write them, and label files that disagree with their images."""

import re

import numpy as np
import pytest
from faster_coco_eval import COCOeval_faster
from support import TINY, blank, results_of, run, voc_xml, write

from sfod import SfodError
from sfod.config import training_config
from sfod.data import open_dataset
from sfod.data.catalog import target_files
from sfod.data.classes import Labels
from sfod.data.dataset import DictDataset
from sfod.data.readers.parsing import as_id
from sfod.data.validation import check_labels
from sfod.evaluation import Detections, DetectionScorer
from sfod.methods import Domains

CAR = [10, 5, 30, 15]  # in an image of 40×20
YOLO_CAR = "0 0.5 0.5 0.5 0.5"


def coco(file_name="a.png", box=(10, 5, 20, 10), size=(40, 20), **label):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": size[0], "height": size[1]}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.9} | label],
    }


def scalabel(x2=29, **frame):
    box = {"x1": 10, "y1": 5, "x2": x2, "y2": 14}
    return [{"name": "a.png", "labels": [{"category": "car", "box2d": box, "score": 1}]} | frame]


def voc(size="<width>40</width><height>20</height>", box=(11, 6, 30, 15)):
    return voc_xml(("car", *box, 0)).replace("<object>", f"<size>{size}</size><object>")


def kitti(x2=30):
    return f"Car 0 0 0 10 5 {x2} 15 0 0 0 0 0 0 0"


def write_all(folder, files):
    for name, content in files.items():
        write(folder / name, blank() if content is None else content)


def evaluate(folder, dataset, predictions, *arguments, status=0):
    options = ["--predictions", write(folder / "guessed/p.json", predictions), "--dataset", dataset]
    run("evaluate", *options, "--output", folder / "out", *arguments, status=status)
    return None if status else results_of(folder / "out")[str(dataset)]["AP50"]


def yolo(settings, **more):
    files = {"images/val/a.png": None, "labels/val/a.txt": YOLO_CAR, "images/train/b.png": None}
    return files | {"labels/train/b.txt": YOLO_CAR, "data.yaml": settings} | more, "data.yaml"


VOC = {"JPEGImages/a.png": None, "Annotations/a.xml": voc(), "JPEGImages/b.png": None}
READABLE = {
    "coco_float_ids": ({"a.png": None, "l.json": coco(image_id=1.0, category_id="1.0")}, "l.json"),
    "coco_windows_path": ({"a.png": None, "l.json": coco("..\\label\\a.png")}, "l.json"),
    "coco_unknown_size": ({"a.png": None, "l.json": coco(size=(0, None))}, "l.json"),
    "scalabel_object": ({"a.png": None, "l.json": {"config": {}, "frames": scalabel()}}, "l.json"),
    "scalabel_video": ({"v/a.png": None, "l.json": scalabel(videoName="v")}, "l.json"),
    "voc_size_zero": ({"a.png": None, "a.xml": voc("<width>0</width><height/>")}, ""),
    "voc_split_folders": ({"images/test/a.png": None, "labels/test/a.xml": voc()}, "labels/test"),
    "voc_class_list": (
        VOC | {"Annotations/b.xml": voc(), "ImageSets/Main/car_val.txt": "a  1\r\n"},
        "ImageSets/Main/car_val.txt",
    ),
    "yolo_list_file": yolo("val: v.txt\nnames: [car]", **{"v.txt": "./images/val/a.png\n\n"}),
    "yolo_foreign_list": yolo("val: v.txt\nnames: [car]", **{"v.txt": "C:\\d\\images\\val\\a.png"}),
    "yolo_list_of_folders": yolo("val: [images/val]\nnames: {0: car}\ntest:"),
    "yolo_validation": yolo("validation: images/val\nnc: 1\nnames: [car]"),
    "yolo_foreign_path": yolo("path: /content/cars\nval: images/val\nnames: [car]"),
    "yolo_stray_parent": yolo("val: ../images/val\nnames: [car]"),
    "yolo_datasets_folder": (
        {"datasets/cars/images/a.png": None, "datasets/cars/labels/a.txt": YOLO_CAR}
        | {"cars.yaml": "path: cars\nval: images\nnames: [car]\ndownload: exit(1)"},
        "cars.yaml",
    ),
    "yolo_pose": yolo(
        "val: images/val\nnames: [car]\nkpt_shape: [2, 3]",
        **{"labels/val/a.txt": f"{YOLO_CAR} 0.1 0.1 2 0.9 0.9 1"},
    ),
    "yolo_oriented": yolo(
        "val: images/val\nnames: [car]",
        **{"labels/val/a.txt": "0 0.25 0.5 0.5 0.25 0.75 0.5 0.5 0.75"},
    ),
    "yolo_notes": yolo("val: images/val\nnames: [car]", **{"labels/val/classes.txt": "car"}),
}


@pytest.mark.parametrize("name", READABLE)
def test_each_form_reads_as_the_same_car(name, tmp_path):
    files, entry = READABLE[name]
    write_all(tmp_path / "set", files)
    (frame,) = open_dataset(str(tmp_path / "set" / entry)).frames()
    assert frame.boxes.tolist() == [CAR] and frame.names == ("car",)
    assert evaluate(tmp_path, tmp_path / "set" / entry, coco("..\\tool\\4\\a.png")) == 100


def test_coco_paths_may_differ_in_kind_but_not_meet_in_one_file(tmp_path):
    content = coco()
    content["images"].append({"id": 2, "file_name": "..\\label\\b.png"})
    write_all(tmp_path, {"a.png": None, "b.png": None, "l.json": content})
    assert open_dataset(str(tmp_path)).files() == [str(tmp_path / x) for x in ("a.png", "b.png")]
    content["images"].append({"id": 3, "file_name": "other/b.png"})
    with pytest.raises(SfodError, match=r"but only .*b\.png is there"):
        open_dataset(str(write(tmp_path / "l.json", content))).files()


def test_training_and_adaptation_read_the_train_split(tmp_path):
    write_all(tmp_path, yolo("train: images/train\nval: images/val\nnc: 1")[0])
    name, train = str(tmp_path / "data.yaml"), [str(tmp_path / "images/train/b.png")]
    cfg = training_config(TINY, ["DATASETS.TRAIN", [name]])
    assert Domains.open(cfg, ["class_0"]).source.files == target_files(name) == train
    write(tmp_path / "data.yaml", "val: images/val\nnc: 1")
    with pytest.raises(SfodError, match="has no `train` images"):
        Domains.open(cfg, ["class_0"])


def test_bdd100ks_root_trains_on_train(data):
    cfg = training_config(TINY, ["DATASETS.TRAIN", [str(data / "bdd100k")]])
    assert all("/train/" in file for file in Domains.open(cfg, cfg.SFOD.CLASSES).source.files)


KITTI = {"image_2/a.png": None, "label_2/a.txt": kitti()}
WRONG = {
    "coco_size": ({"a.png": None, "l.json": coco(size=(80, 40))}, "a.png is 40×20, .* for 80×40"),
    "coco_turned": ({"a.png": None, "l.json": coco(size=(20, 40))}, "EXIF"),
    "coco_outside": ({"a.png": None, "l.json": coco(box=(50, 5, 9, 9))}, r"1 box\(es\) outside"),
    "coco_fractions": ({"a.png": None, "l.json": coco(box=(0.2, 0.2, 0.5, 0.5))}, "not fractions"),
    "coco_crowds": ({"a.png": None, "l.json": coco(iscrowd=1)}, "Every box .* is a crowd"),
    "voc_size": ({"a.png": None, "a.xml": voc("<width>9</width><height>8</height>")}, "for 9×8"),
    "scalabel_size": ({"a.png": None, "l.json": scalabel(size={"width": 9, "height": 8})}, "9×8"),
    "scalabel_outside": ({"a.png": None, "l.json": scalabel(x2=59)}, "outside"),
    "kitti_outside": (KITTI | {"label_2/a.txt": kitti(x2=60)}, "outside"),
    "kitti_stray": (KITTI | {"label_2/b.txt": kitti()}, r"named like .*b\.txt"),
    "yolo_stray": (
        yolo("val: images/val\nnames: [car]", **{"labels/val/c.png.txt": YOLO_CAR})[0],
        r"named like no image .*c\.png\.txt",
    ),
    "yolo_count": (yolo("val: images/val\nnc: 2\nnames: [car]")[0], "nc is 2"),
}


@pytest.mark.parametrize("name", WRONG)
def test_labels_that_would_give_a_wrong_score_are_refused(
    name, adapt, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("sfod.cli.check.take_trial_step", lambda *arguments: None)
    files, message = WRONG[name]
    write_all(tmp_path / "set", files)
    assert not adapt("--dataset", tmp_path / "set", status=1).exists()
    evaluate(tmp_path, tmp_path / "set", coco(), status=1)
    run("check", "--dataset", tmp_path / "set", "--output", tmp_path / "drawn", status=1)
    errors = capsys.readouterr().err.split("sfod: ")[1:]
    assert len(errors) == 3 and all(re.search(message, error) for error in errors)


def test_a_mask_of_another_size_is_refused(tmp_path):
    write_all(tmp_path, {"images/a.png": None, "masks/a.png": blank(10, 20)})
    dataset = open_dataset(str(tmp_path), "segmentation")
    with pytest.raises(SfodError, match="is 40×20, but its labels are for 20×10"):
        check_labels(dataset, dataset.frames())


def test_check_names_repeats_and_unknown_classes(tmp_path, capsys):
    content = coco()
    content["annotations"] *= 2
    content["images"].append(content["images"][0] | {"id": 2})
    write_all(tmp_path, {"a.png": None, "l.json": content})
    run("check", "--dataset", tmp_path, "--classes", "bus", "--output", tmp_path / "o", status=1)
    error = capsys.readouterr().err
    assert all(text in error for text in ("repeat another", "more than once", "lacks: car"))


@pytest.mark.parametrize(
    "predictions, message",
    [
        (coco(size=(80, 40)), "are for 80×40"),
        (coco("b.png"), "fits 0 frames"),
        (coco(box=(10, 5, -1, 1)), "negative size"),
    ],
)
def test_predictions_for_other_images_are_refused(predictions, message, tmp_path, capsys):
    write_all(tmp_path / "set", {"a.png": None, "a.xml": voc("")})
    evaluate(tmp_path, tmp_path / "set", predictions, status=1)
    assert message in capsys.readouterr().err


def test_predictions_as_scalabels_object_and_under_a_class_map(tmp_path):
    write_all(tmp_path / "set", {"a.png": None, "a.xml": voc().replace("car", "auto")})
    mapped = ["--classes", "car", "SFOD.CLASS_MAP", "{auto: car}"]
    assert evaluate(tmp_path, tmp_path / "set", {"frames": scalabel()}, *mapped) == 100


def test_every_data_set_is_scored_and_every_folder_adapted_to(adapt, data, capsys):
    folders = ["--images", data / "pacs/photo", "--images", data / "pacs/sketch"]
    folder = adapt("--dataset", "cityscapes_val", "--dataset", "bdd100k_val", *folders)
    assert list(results_of(folder)) == ["cityscapes_val", "bdd100k_val"]
    assert "on 14 unlabelled images" in capsys.readouterr().out


def test_scoring_many_classes_pairs_no_image_with_an_absent_class(monkeypatch):
    names, pairs = [str(index) for index in range(300)], []
    dicts = [
        {"file_name": name, "annotations": [{"bbox": CAR, "category": name}]} for name in names
    ]
    found = [Detections(np.array([CAR]), np.ones(1), np.array([i - i % 2])) for i in range(300)]
    evaluate_pairs = COCOeval_faster.evaluate

    def counting(self):
        pairs.append(len(self.params.imgIds) * len(self.params.catIds))
        evaluate_pairs(self)

    monkeypatch.setattr(COCOeval_faster, "evaluate", counting)
    assert DetectionScorer(Labels(DictDataset(dicts), names)).score(found)["AP50"] == pytest.approx(
        50
    )
    assert sum(pairs) == 450  # each even class has two images, and each odd one has one


def test_escape_sequences_in_names_are_shown_as_text(adapt, tmp_path, capsys):
    name = "car\x1b]0;owned\x07\x9b2J"
    content = coco() | {"categories": [{"id": 1, "name": name}]}
    write_all(tmp_path / "set", {"a.png": None, "l.json": content})
    run("check", "--dataset", tmp_path / "set", "--output", tmp_path / "drawn")
    adapt("--dataset", tmp_path / "set", status=1)
    write(tmp_path / "set/\x1b[2J.png", "junk")
    folder = adapt(
        "--dataset", tmp_path / "set", "--classes", f"a,{name},b,c", images=tmp_path / "set"
    )
    printed = "".join(capsys.readouterr()) + (folder / "log.txt").read_text()
    assert not {"\x1b", "\x07", "\x9b"} & set(printed)
    assert printed.count(r"car\x1b]0;owned\x07\x9b2J") >= 3 and r"\x1b[2J.png" in printed


def test_only_whole_numbers_lose_their_decimal_zero():
    assert [as_id(x) for x in (1.0, "1.0", 10, "cam1.0", "1.5.0")] == [
        "1",
        "1",
        "10",
        "cam1.0",
        "1.5.0",
    ]
