import os
from pathlib import Path

import pytest
import torch
from support import TINY, run, write_data_root

torch.set_num_threads(1)  # the tests run in parallel, on models too small to share out


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data root with generated images in every public layout."""
    root = tmp_path_factory.mktemp("datasets")
    write_data_root(root)
    return root


@pytest.fixture(scope="session", autouse=True)
def environment(data, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(data))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def source(environment, tmp_path_factory):
    """The weights of `TINY`, trained just long enough to find objects."""
    folder = tmp_path_factory.mktemp("source")
    run("train", "--config-file", TINY, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", 300)
    return folder / "model_final.pth"


@pytest.fixture(scope="session")
def fog(data):
    return data / "cityscapes" / "leftImg8bit_foggy" / "train"


@pytest.fixture
def adapt(source, fog, tmp_path):
    """Runs a short `sfod adapt` and returns its output folder."""

    def call(*arguments, output="out", images=fog, weights=source, config=TINY, status=0):
        options = ["--config-file", config, "--weights", weights, "--images", images]
        short = ["SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 2, "SFOD.SURVEY_IMAGES", 4]
        run("adapt", *options, "--output", tmp_path / output, *short, *arguments, status=status)
        return tmp_path / output

    return call


@pytest.fixture(scope="session")
def real():
    """The folder that holds the real `data` and `models`."""
    if not os.environ.get("SFOD_TEST_DATA"):
        pytest.skip("SFOD_TEST_DATA is not set")
    return Path(os.environ["SFOD_TEST_DATA"])
