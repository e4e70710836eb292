"""Videos: sampling, holding out, damage, and `sfod predict`."""

import json
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from footage import Generated
from support import TINY, run, write, write_video

from sfod.config import adaptation_config
from sfod.data import footage
from sfod.data.images import image_size
from sfod.data.loader import open_target
from sfod.data.video import Clip
from sfod.methods.default.validation_sample import reserved_images


@pytest.fixture(scope="module")
def scenes():
    return [shot.pixels for shot in islice(Generated().ordinary("train"), 100)]


def target_of(output, *paths):
    settings = ["SFOD.TARGET", list(map(str, paths)), "OUTPUT_DIR", str(output)]
    return open_target(adaptation_config(TINY, "default", settings)[0])


def seconds(target):
    return [
        float(Path(file).stem.rpartition("_")[2].removesuffix("s")) for file in target.stretches
    ]


def test_frames_are_spread_over_all_footage(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(footage, "MAX_FRAMES", 20)
    write_video(tmp_path / "in/a.mp4", scenes[:75])
    write_video(tmp_path / "in/sub/A.MP4", scenes[75:])
    expected = [*np.arange(0, 75, 5) / 10, *np.arange(0, 25, 5) / 10]
    assert seconds(target_of(tmp_path / "out", tmp_path / "in")) == pytest.approx(expected)


def test_repeated_frames_are_dropped_and_a_resume_finds_the_same(scenes, tmp_path):
    write_video(tmp_path / "a.mp4", [pixels for pixels in scenes[:6] for _ in range(10)])
    target = target_of(tmp_path / "out", tmp_path)  # the output folder lies among the images
    assert seconds(target) == pytest.approx(range(6))
    assert target_of(tmp_path / "out", tmp_path).files == target.files


def test_whole_stretches_are_reserved(scenes, tmp_path):
    target = target_of(tmp_path / "out", write_video(tmp_path / "a.mp4", scenes))
    reserved = reserved_images(target)
    assert len(reserved) == 20 and len({index // 4 for index in reserved}) == 5


def test_damaged_clips_and_other_files_are_named(scenes, tmp_path, caplog):
    whole = write_video(tmp_path / "in/whole.mp4", scenes[:5]).read_bytes()
    (tmp_path / "in/cut.mp4").write_bytes(whole[: len(whole) // 2])
    write(tmp_path / "in/list.mp4", "ffconcat version 1.0\nfile whole.mp4\n")
    write(tmp_path / "in/photo.heic", "junk")
    write(tmp_path / "in/still.png", scenes[9])
    assert len(target_of(tmp_path / "out", tmp_path / "in")) == 6
    assert all(name in caplog.text for name in ("cut.mp4", "list.mp4", "photo.heic"))


def test_a_phones_video_is_turned_upright(scenes, tmp_path):
    content = write_video(tmp_path / "a.mp4", scenes[:1]).read_bytes()
    level, clockwise = (
        np.array([a, b, 0, -b, a, 0, 0, 0, 1 << 30], ">i4").tobytes()
        for a, b in [(65536, 0), (0, 65536)]
    )
    movie, _, rest = content.rpartition(level)  # the track's display matrix
    (tmp_path / "a.mp4").write_bytes(movie + clockwise + rest)
    ((_, _, image),) = Clip.open(tmp_path / "a.mp4").decode()
    assert np.abs(image.permute(1, 2, 0).numpy() - np.rot90(scenes[0], -1).astype(int)).mean() < 8


def test_predict_writes_every_frames_boxes_and_a_drawn_video(sound, scenes, tmp_path):
    video, still = write_video(tmp_path / "a.mp4", scenes[:7]), write(tmp_path / "b.png", scenes[3])
    model = ["--config-file", TINY, "--weights", sound, "--output", tmp_path / "out"]
    run("predict", *model, "--images", video, still, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.3)
    coco = json.loads((tmp_path / "out/predictions.json").read_text())
    assert [x["file_name"] for x in coco["images"]] == ["b.png", *(f"a.mp4#{n}" for n in range(7))]
    assert coco["images"][4]["second"] == 0.3 and min(x["score"] for x in coco["annotations"]) > 0.3
    on_still, on_frame = (
        [x["bbox"] for x in coco["annotations"] if x["image_id"] == i] for i in (1, 5)
    )
    assert np.abs(np.array(on_frame) - on_still[0]).max(axis=1).min() < 6  # H.264 moves it
    with av.open(tmp_path / "out/videos/a.mp4.mp4") as drawn:
        stream = drawn.streams.video[0]
        assert (stream.frames, stream.average_rate) == (7, Fraction(10))
        assert (stream.codec_context.height, stream.codec_context.width) == image_size(still)


def test_only_damaged_footage_is_an_error(adapt, tmp_path, capsys):
    adapt(images=write(tmp_path / "a.mp4", "junk"), status=1)
    assert "No image can be read" in capsys.readouterr().err
