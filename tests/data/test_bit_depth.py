"""Images of more than 8 bits."""

import json

import cv2
import numpy as np
import pytest
import torch
from support import TINY, run

from sfod import SfodError
from sfod.config import training_config
from sfod.data.images import pixel_range_of, read_image
from sfod.data.loader import Loader

RAMP = np.tile(np.arange(256.0), (8, 1))


def save(path, values, dtype=np.uint16):
    path.parent.mkdir(exist_ok=True)
    assert cv2.imwrite(str(path), values.astype(dtype))
    return str(path)


@pytest.mark.parametrize("colour", [False, True])
@pytest.mark.parametrize(
    "name, dtype, black, white",
    [
        ("10.png", np.uint16, 0, 1023),
        ("12.png", np.uint16, 0, 4095),
        ("14.tif", np.uint16, 0, 16383),
        ("16.png", np.uint16, 0, 65535),
        ("thermal.png", np.uint16, 7000, 8020),
        ("signed.tif", np.int16, -500, 520),
        ("unit.tif", np.float32, 0, 1),
        ("bytes.tif", np.float32, 0, 255),
        ("kelvin.tif", np.float32, 280, 310),
    ],
)
def test_every_depth_reads_like_its_8_bit_twin(name, dtype, black, white, colour, tmp_path):
    grey = np.dstack([RAMP, RAMP[:, ::-1], RAMP]) if colour else RAMP
    file = save(tmp_path / name, black + grey / 255 * (white - black), dtype)
    twin = read_image(save(tmp_path / "twin.png", grey, np.uint8))
    assert (read_image(file, pixel_range_of([file])).int() - twin).abs().max() <= 1


def test_one_mapping_serves_the_whole_data_set_whatever_its_dead_pixels(tmp_path):
    warm = 7500 + np.tile(RAMP, (4, 1)) * 2
    warm[0, :2] = 0, 16383
    files = [save(tmp_path / "cold.png", 7000 + RAMP * 2), save(tmp_path / "warm.png", warm)]
    loader = Loader(training_config(TINY, ["INPUT.MIN_SIZE_TEST", 0]), files)
    assert loader.pixel_range == pytest.approx([7000, 8010], abs=3)
    means = [float(loader.load(index)["image"].float().mean()) for index in (0, 1)]
    assert means == pytest.approx([255 * 255 / 1010, 255 * 755 / 1010], abs=1)


def test_the_pixel_limit_holds_for_float_colour_tiffs(tmp_path, monkeypatch):
    monkeypatch.setattr("sfod.data.images.MAX_PIXELS", 1000)
    with pytest.raises(SfodError, match="is 256×8; the limit is 1,000"):
        read_image(save(tmp_path / "a.tif", np.dstack([RAMP] * 3), np.float32))


def test_floats_that_are_not_numbers_become_black(tmp_path):
    values = RAMP / 255
    values[:, 200] = np.nan
    row = read_image(save(tmp_path / "a.tif", values, np.float32))[0, 0]
    assert row[199:202].tolist() == [199, 0, 201]


def test_8_bit_images_need_no_mapping_and_floats_do_not_mix_with_integers(tmp_path):
    assert pixel_range_of([save(tmp_path / "a.png", RAMP / 9, np.uint8)]) == []
    with pytest.raises(SfodError, match="mix floats with integers"):
        pixel_range_of([save(tmp_path / "b.png", RAMP), save(tmp_path / "c.tif", RAMP, np.float32)])


def test_the_checkpoint_records_the_mapping_and_prediction_uses_it(
    adapt, sound, data, tmp_path, capsys
):
    clear = sorted((data / "cityscapes/leftImg8bit/train").rglob("*.png"))
    for index, path in enumerate(clear):
        save(tmp_path / f"thermal/{index}.png", 7000 + 4.0 * cv2.imread(str(path)))
    weights = adapt(images=tmp_path / "thermal", weights=sound) / "model_final.pth"
    black, white = torch.load(weights)["pixel_range"]
    assert 7000 <= black < 7150 and 7850 < white <= 8020

    def predict(name, values, dtype, status=0):
        image, output = save(tmp_path / name / "a.png", values, dtype), tmp_path / f"{name} out"
        model = ["--config-file", TINY, "--weights", weights]
        run("predict", *model, "--images", image, "--output", output, status=status)
        return status or json.loads((output / "predictions.json").read_text())["annotations"]

    dim = 7000 + 3.0 * cv2.imread(str(clear[0]))  # alone, it would be stretched
    mapped = (255 * (dim - black) / (white - black)).clip(0, 255).round()
    assert predict("deep", dim, np.uint16) == predict("shallow", mapped, np.uint8) != []
    predict("other camera", dim + 20000, np.uint16, status=1)
    assert "SFOD.PIXEL_RANGE" in capsys.readouterr().err
