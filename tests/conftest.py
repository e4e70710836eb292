import os
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from unittest import mock

import cv2
import pytest
import torch
from filelock import FileLock
from footage import Generated, write_coco
from simulated_cuda import simulated_cuda
from support import TINY, collect_garbage_rarely, flat, run, shallow_resnets, write_data_root

from sfod.config import assemble
from sfod.config.assemble import default_device
from sfod.methods.teachers import huggingface

# The tests run in parallel, on models and images too small to share out.
torch.set_num_threads(1)
cv2.setNumThreads(1)


def pytest_collection_finish():
    collect_garbage_rarely()


@contextmanager
def shared_folder(tmp_path_factory, name):
    """A folder that all workers share, and that only one of them holds at a time."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / name
    with FileLock(f"{folder}.lock"):
        yield folder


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
        # Tests that compare weights need the same arithmetic on every machine. Those of other
        # devices and precisions ask for them, through `gpu` and SFOD.PRECISION.
        if torch.cuda.is_available():
            torch.cuda.init()
            torch.cuda.device_count()  # PyTorch keeps the first count after that
            patch.setenv("CUDA_VISIBLE_DEVICES", "")  # now only for child processes
        # No test downloads the default teacher. Those that want one build a small one.
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hub")))
        patch.setattr(huggingface, "DEFAULT_MODEL", str(tmp_path_factory.mktemp("no_teacher")))
        patch.setattr(assemble, "default_device", lambda: "cpu")
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        yield


@pytest.fixture(scope="session")
def source(environment, tmp_path_factory):
    """The weights of `TINY`, trained just long enough to find objects."""
    with shared_folder(tmp_path_factory, "source") as folder:
        if not (folder / "model_final.pth").exists():
            run("train", "--config-file", TINY, "OUTPUT_DIR", folder, "SOLVER.MAX_ITER", 300)
    return folder / "model_final.pth"


@pytest.fixture(scope="session")
def sound(environment, tmp_path_factory):
    """The weights of `TINY`, trained on enough scenes to work on new ones."""
    with shared_folder(tmp_path_factory, "sound") as folder:
        if not (folder / "model_final.pth").exists():
            write_coco(folder / "data", islice(Generated().ordinary("source"), 200))
            data = ["DATASETS.TRAIN", folder / "data", "OUTPUT_DIR", folder]
            schedule = ["SOLVER.MAX_ITER", 700, "SOLVER.IMS_PER_BATCH", 4, "SOLVER.BASE_LR", 0.005]
            views = ["SFOD.VIEWS.rescale.scale", [0.8, 1.2]]
            run("train", "--config-file", TINY, *data, *schedule, *views)
    return folder / "model_final.pth"


@pytest.fixture
def shallow():
    with shallow_resnets():
        yield


@pytest.fixture(scope="session")
def fog(data):
    return data / "cityscapes" / "leftImg8bit_foggy" / "train"


@pytest.fixture(scope="session")
def detr(tmp_path_factory):
    """The folder of a small DETR, which finds a "Bus" in the middle quarter of every image."""
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[4] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "num_queries": 1}
    sizes |= {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label={0: "kite", 1: "Bus"}, **sizes
    )
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[1] = 99
    for parameter in model.bbox_predictor.layers[-1].parameters():
        parameter.data.zero_()
    folder = tmp_path_factory.mktemp("detr")
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def adapt(source, fog, tmp_path):
    """Runs a short `sfod adapt` and returns its output folder."""

    def call(*arguments, output="out", images=fog, weights=source, config=TINY, status=0):
        options = {"--config-file": config, "--weights": weights, "--images": images}
        options = {name: value for name, value in options.items() if name not in arguments}
        short = ["SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 2, "SFOD.SURVEY_IMAGES", 4]
        if "--method" in arguments:  # with so few images, the guard would keep the source model
            short += ["SFOD.GUARD", False]
        run(
            "adapt",
            *flat(options),
            "--output",
            tmp_path / output,
            *short,
            *arguments,
            status=status,
        )
        return tmp_path / output

    return call


@pytest.fixture(scope="session")
def gpu():
    """`with gpu():` runs on the real GPU if there is one, and otherwise on a simulated one."""

    @contextmanager
    def using():
        device = nullcontext() if torch.cuda.is_available() else simulated_cuda()
        with device, mock.patch.object(assemble, "default_device", default_device):
            yield

    return using


@pytest.fixture(scope="session")
def real():
    """The folder that holds the real `data` and `models`."""
    if not os.environ.get("SFOD_TEST_DATA"):
        pytest.skip("SFOD_TEST_DATA is not set")
    return Path(os.environ["SFOD_TEST_DATA"])
