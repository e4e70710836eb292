import json

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image
from support import TINY, blank, run, voc_xml, write

from sfod import SfodError
from sfod.config import training_config
from sfod.data import open_dataset
from sfod.data.catalog import target_files
from sfod.data.classes import Labels
from sfod.data.images import read_image
from sfod.data.loader import LabeledLoader, Loader

EIGHT = ["person", "rider", "car", "truck", "bus", "train", "motorcycle", "bicycle"]


def boxes_of(name, classes=EIGHT, renames=None, root=None):
    """For each frame, [x1, y1, x2, y2, class, kind] of each box."""
    labels = Labels(open_dataset(str(name), arguments={name: {"root": root}}), classes, renames)
    return [
        [
            [*np.round(box, 3).tolist(), classes[c] if c >= 0 else "*", k]
            for box, c, k in zip(*labels.boxes(frame))
        ]
        for frame in labels.frames
    ]


def test_cityscapes_boxes_are_the_masks_tight_boxes(tmp_path):
    ids = np.zeros((20, 40), np.uint16)
    ids[2:5, 3:9], ids[10:12, 0:2], ids[15, 30:40], ids[0, 0] = 26001, 24, 29000, 33000
    for stem, mask in {"a_0_1": ids, "a_0_2": ids * 0}.items():
        write(tmp_path / f"gtFine/val/a/{stem}_gtFine_instanceIds.png", mask)
        for level in ("0.005", "0.01", "0.02"):
            write(
                tmp_path / f"leftImg8bit_foggy/val/a/{stem}_leftImg8bit_foggy_beta_{level}.png",
                blank(),
            )
    expected = [[0, 10, 2, 12, "person", 1], [3, 2, 9, 5, "car", 0], [0, 0, 1, 1, "bicycle", 0]]
    for _ in ("read", "cached"):
        assert boxes_of("foggy_cityscapes_0.02_val", root=tmp_path) == [expected, []]
    assert boxes_of("foggy_cityscapes_all_val", root=tmp_path) == [expected] * 3 + [[]] * 3
    write(tmp_path / "gtFine/val/a/a_0_1_gtFine_instanceIds.png", ids * 0)
    assert boxes_of("foggy_cityscapes_0.02_val", root=tmp_path) == [[], []]


def test_cityscapes_pixels_are_matched_by_name():
    labels = Labels(open_dataset("cityscapes_sem_seg_val"), ["sky", "road"])
    mask = labels.mask(labels.frames[0])
    assert (mask[0, -1], mask[-1, 0], set(np.unique(mask))) == (0, 1, {0, 1, 255})


def label(category, **attributes):
    return {
        "category": category,
        "attributes": attributes,
        "box2d": {"x1": 1, "y1": 2, "x2": 3, "y2": 4},
    }


@pytest.mark.parametrize("release", ["2018", "2020", "files"])
def test_bdd_releases_read_alike(tmp_path, release):
    names = (
        ("pedestrian", "bicycle", "motorcycle")
        if release == "2020"
        else ("person", "bike", "motor")
    )
    labels = [*map(label, names), label("car", crowd=True), label("trailer"), label("van")]
    labels += [label("traffic sign"), {"category": "lane", "poly2d": []}]
    frames = {"a": ("daytime", labels), "b": ("daytime", None), "c": ("night", labels)}
    entries = []
    for name, (time, objects) in frames.items():
        write(tmp_path / f"images/100k/val/{name}.jpg", blank())
        entries.append(
            {"name": f"{name}.jpg", "attributes": {"timeofday": time}, "labels": objects}
        )
        if release == "files":
            entry = {
                "name": name,
                "attributes": {"timeofday": time},
                "frames": [{"objects": objects}],
            }
            write(tmp_path / f"labels/100k/val/{name}.json", entry)
    if release != "files":
        name = "det_20/det_val.json" if release == "2020" else "bdd100k_labels_images_val.json"
        write(
            tmp_path / "labels" / name,
            "\ufeff" + json.dumps(entries, indent=1).replace("\n", "\r\n"),
        )
    kinds = [("person", 0), ("bicycle", 0), ("motorcycle", 0), ("car", 1), ("truck", 1), ("car", 0)]
    expected = [[1, 2, 4, 5, *kind] for kind in kinds]
    assert boxes_of("bdd100k_daytime_val", root=tmp_path) == [expected, []]
    assert boxes_of(tmp_path) == [expected, [], expected]


def test_bdd_reports_images_without_an_entry(tmp_path, caplog):
    for name in "ab":
        write(tmp_path / f"images/100k/train/{name}.jpg", blank())
    write(tmp_path / "labels/det_20/det_train.json", [{"name": "a.jpg"}])
    assert len(boxes_of(tmp_path)) == 1 and "1 images have no entry" in caplog.text
    assert len(target_files(str(tmp_path))) == 2


def test_named_sets_are_in_detectron2s_catalog():
    record = DatasetCatalog.get("bdd100k_night_val")[0]
    names = MetadataCatalog.get("bdd100k_night_val").thing_classes
    found = [[*a["bbox"], names[a["category_id"]], a["iscrowd"]] for a in record["annotations"]]
    assert (record["height"], record["width"], [found]) == (192, 384, boxes_of("bdd100k_night_val"))


def coco(*names):
    return {
        "images": [{"id": "x", "file_name": "зима 1.jpg"}, {"id": "y", "file_name": "b.jpg"}],
        "categories": [{"id": 70 - 7 * i, "name": name} for i, name in enumerate(names)],
        "annotations": [
            {"image_id": "x", "category_id": 70 - 7 * i, "bbox": [1, 2, 3, 4]}
            for i in range(len(names))
        ],
    }


def test_coco_classes_are_matched_by_name(tmp_path):
    image = write(tmp_path / "val2017" / "зима 1.jpg", blank())
    path = write(tmp_path / "annotations/instances_val2017.json", coco("Car", "Pedestrian"))
    assert boxes_of(path) == [[[1, 2, 4, 6, "car", 0], [1, 2, 4, 6, "person", 0]], []]
    assert open_dataset(str(tmp_path)).files()[0] == str(image)


def test_an_unknown_class_is_an_error_until_it_is_mapped(tmp_path):
    path = write(tmp_path / "labels.json", coco("lorry", "dog"))
    with pytest.raises(SfodError, match=r"(?s)lacks: dog, lorry.*person, rider.*SFOD.CLASS_MAP"):
        boxes_of(path)
    assert boxes_of(path, renames={"lorry": "truck", "dog": None})[0] == [[1, 2, 4, 6, "truck", 0]]


def test_names_match_however_they_were_typed(tmp_path):
    path = write(tmp_path / "labels.json", coco("Ve\u0301lo", "fire\xa0ENGINE", "Big_Dog"))
    found = boxes_of(path, ["fire_engine", "v\xe9lo"], {"big dog": None})
    assert [box[4] for box in found[0]] == ["v\xe9lo", "fire_engine"]


def test_a_model_with_both_spellings_keeps_them_apart(tmp_path):
    path = write(tmp_path / "labels.json", coco("pedestrian", "person"))
    assert [box[4] for box in boxes_of(path, ["person", "pedestrian"])[0]] == [
        "pedestrian",
        "person",
    ]


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n")])
def test_voc_yolo_and_kitti(tmp_path, saved):
    for image in ("voc/JPEGImages", "yolo/images/val", "kitti/image_2"):
        write(tmp_path / image / "ü b.PNG", blank())
    write(
        tmp_path / "voc/Annotations/ü b.xml",
        saved(voc_xml(("car", 11, 6, 30.5, 15, 0), ("bus", 1, 1, 2, 2, 1))),
    )
    assert boxes_of(tmp_path / "voc") == [[[10, 5, 30.5, 15, "car", 0], [0, 0, 2, 2, "bus", 2]]]

    write(tmp_path / "yolo/images/val/z.png", blank())
    write(tmp_path / "yolo/labels/val/ü b.TXT", saved("1 0.5 0.5 0.5 0.5\n0 0 0 0.1 0 0.05 0.2\n"))
    write(tmp_path / "yolo/data.yaml", saved("val: images/val\nnames:\n  0: bus\n  1: car\n"))
    for path in ("yolo", "yolo/data.yaml", "yolo/images/val", "yolo/labels/val"):
        assert boxes_of(tmp_path / path) == [
            [],
            [[10, 5, 30, 15, "car", 0], [0, 0, 4, 4, "bus", 0]],
        ]

    lines = "".join(
        f"{n} 0 0 0 1 2 3 4 0 0 0 0 0 0 0\n" for n in ("Cyclist", "Van", "DontCare", "Misc")
    )
    write(tmp_path / "kitti/label_2/ü b.txt", saved(lines))
    kinds = [("rider", 0), ("car", 2), ("*", 1)]
    assert boxes_of(tmp_path / "kitti") == [[[1, 2, 3, 4, *kind] for kind in kinds]]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.txt", "0 0.5 0.5 0.1 0.1\n0 20 10 4 4", "Line 2 of .*not pixels"),
        ("a.txt", "5 0.5 0.5 0.1 0.1", "class 5 is not among"),
        ("a.txt", "0 0.5 0.5 nan 0.1", "not a number"),
        ("a.xml", "<annotation><object>", "not valid VOC XML"),
        ("a.xml", voc_xml(("car", 9, 9, 1, 1, 0)), "negative size"),
        ("a.json", '[{"name": "a.png", "labels": [', "not valid JSON"),
        ("a.json", '{"annotations": []}', "'images' is missing"),
        ("notes.md", "", "No labels in"),
    ],
)
def test_bad_labels_name_their_fault(tmp_path, name, content, message):
    write(tmp_path / "a.png", blank())
    write(tmp_path / name, content)
    if name == "a.txt":
        write(tmp_path / "classes.txt", "car")
    with pytest.raises(SfodError, match=message):
        boxes_of(tmp_path)


def test_real_voc_and_yolo_agree(real):
    names = ["vehicle", "bike", "motobike", "traffic_light", "traffic_sign"]
    voc, yolo = (boxes_of(real / "data/formats/carla" / form, names) for form in ("voc", "yolo"))
    assert [len(frame) for frame in voc] == [len(frame) for frame in yolo] == [2, 11, 12, 0, 7]
    for a, b in zip(voc[1], yolo[1]):
        assert a[4:] == b[4:] and a[:4] == pytest.approx(b[:4], abs=1.6)


def test_real_kitti_and_bdd(real):
    assert boxes_of(real / "data/formats/kitti")[1][0] == [
        599.41,
        156.4,
        629.75,
        189.25,
        "truck",
        0,
    ]
    assert sum(map(len, boxes_of(real / "data/formats/bdd_det20"))) == 5
    assert len(boxes_of("bdd100k_night_val", root=real / "data/bdd100k")) == 837


def test_a_bare_folder_of_everything(tmp_path):
    grey = np.full((20, 40), 100, np.uint8)
    write(tmp_path / "a/grey.PNG", grey)
    write(tmp_path / "a/b/deep.tif", grey.astype(np.uint16) * 257)
    write(tmp_path / "rgba.png", np.dstack([grey] * 4))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(grey.T.copy()).save(tmp_path / "turned.JPEG", exif=exif)
    for litter in (".DS_Store", "._x.jpg", "Thumbs.db", "__MACOSX/x.jpg"):
        write(tmp_path / litter, "")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    files = target_files(str(tmp_path))
    assert len(files) == 4
    assert all(torch.equal(read_image(f), torch.full((3, 20, 40), 100).byte()) for f in files)


def test_cut_short_and_huge_images_are_refused(tmp_path, data):
    whole = (data / "bdd100k/images/100k/val/0.jpg").read_bytes()
    (tmp_path / "cut.jpg").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(SfodError, match="cut short"):
        read_image(tmp_path / "cut.jpg")
    (tmp_path / "huge.pgm").write_bytes(b"P5 9000 9000 255 ")
    with pytest.raises(SfodError, match="the limit is 80,000,000"):
        read_image(tmp_path / "huge.pgm")


def test_boxes_follow_resizing_flipping_and_channel_order(tmp_path):
    pixels = blank(128, 256)
    pixels[20:60, 10:50, 0] = 255
    write(tmp_path / "a.png", pixels)
    write(tmp_path / "a.xml", voc_xml(("car", 11, 21, 50, 60, 0)))
    cfg = training_config(TINY, ["INPUT.FORMAT", "BGR"])
    batch = next(LabeledLoader(cfg, [Labels(open_dataset(str(tmp_path)), ["car"])]).training(8))
    seen = set()
    for record in batch:
        ys, xs = (record["image"][2] > 127).nonzero().T
        box = record["instances"].gt_boxes.tensor[0].tolist()
        assert box == [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
        seen.add(box[0])
    assert seen == {5, 103}


def test_an_epoch_shows_each_image_once_and_can_be_entered_anywhere(fog):
    loader = Loader(training_config(TINY), target_files(str(fog)))
    steps = [batch for batch, _ in zip(loader.training(2), range(4))]
    assert sorted(record["index"] for batch in steps for record in batch) == list(range(8))
    assert torch.equal(next(loader.training(2, start=3))[1]["image"], steps[3][1]["image"])
    assert set(steps[0][0]) == {"file_name", "index", "height", "width", "image"}


def test_check_counts_draws_and_names_problems(tmp_path, capsys):
    for name, box in {
        "good": (1, 1, 9, 9),
        "outside": (90, 1, 99, 9),
        "broken": (1, 1, 9, 9),
    }.items():
        write(tmp_path / f"set/{name}.png", "junk" if name == "broken" else blank())
        write(tmp_path / f"set/{name}.xml", voc_xml(("[bold]car", *box, 0)))
    run("check", "--dataset", tmp_path / "set", "--output", tmp_path / "drawn", status=1)
    out, err = capsys.readouterr()
    assert "3 images" in out and "[bold]car" in out and "detectron2 0.6" in out
    assert (
        "broken.png" in err
        and "outside.png is 40×20, but has 1 box(es)" in err
        and "good.png" not in err
    )
    assert (tmp_path / "drawn/good.png.boxes.jpg").exists()
