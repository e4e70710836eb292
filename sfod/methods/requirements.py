"""What a run's losses and layers ask of its data, checked before it starts."""

from detectron2.config import CfgNode
from detectron2.utils import comm

from sfod.errors import SfodError
from sfod.losses.needs import Need
from sfod.modeling import Learner
from sfod.modeling.fast.precision import DEFORMABLE
from sfod.modeling.norms.batch_norm import NO_STATISTICS, statistics_layers


def check_requirements(cfg: CfgNode, model: Learner) -> None:
    """Raise, and name the part that cannot work."""
    recipe, needs = cfg.SFOD.RECIPE, model.needs
    if cfg.SFOD.NORM.REQUIRED and not statistics_layers(model.student):
        raise SfodError(f"The method '{recipe}' cannot work: {NO_STATISTICS}")
    deformable = any(isinstance(layer, DEFORMABLE) for layer in model.student.modules())
    if deformable and cfg.SOLVER.MAX_ITER and model.device.type == "cpu":
        raise SfodError(
            "Training deformable convolutions needs a GPU, and MODEL.DEVICE is cpu. "
            "The method adabn trains nothing, and works here."
        )
    if Need.COLOR in needs and len(cfg.MODEL.PIXEL_MEAN) != 3:
        raise SfodError(f"'{needs[Need.COLOR]}' needs a model with three input channels.")
    sources, target = len(cfg.DATASETS.TRAIN), bool(cfg.SFOD.TARGET)
    both = needs.get(Need.SOURCE) or (not model.taught and needs.get(Need.REFERENCE))
    if (both or cfg.SFOD.DATA == "both") and not (sources and target):
        raise SfodError(
            f"'{both or recipe}' is not source-free. It needs labelled images in "
            f"DATASETS.TRAIN beside the unlabelled ones in SFOD.TARGET."
        )
    if cfg.SFOD.DATA == "source" and target:
        raise SfodError(
            f"The method '{recipe}' trains on labelled images alone. Run it with `sfod train`, "
            f"with them in DATASETS.TRAIN and nothing in SFOD.TARGET."
        )
    if Need.LABELS in needs and not sources:
        raise SfodError(f"'{needs[Need.LABELS]}' needs labelled images in DATASETS.TRAIN.")
    if Need.DOMAINS in needs and not (sources > 1 and cfg.SFOD.EQUAL_DOMAINS):
        raise SfodError(
            f"'{needs[Need.DOMAINS]}' compares labelled domains. It needs at least two in "
            f"DATASETS.TRAIN, which has {sources}, and SFOD.EQUAL_DOMAINS True."
        )
    if cfg.SOLVER.MAX_ITER and not sources and not model.objective.losses:
        raise SfodError("No loss to train with. Name a method, or losses in SFOD.LOSSES.")

    batch, passes = cfg.SOLVER.IMS_PER_BATCH, comm.get_world_size() * cfg.SFOD.ACCUMULATE
    if cfg.SFOD.EQUAL_DOMAINS and sources and batch % (passes * sources):
        raise SfodError(
            f"SOLVER.IMS_PER_BATCH {batch} does not divide among {sources} domains × {passes} "
            f"process(es) and accumulated part(s)."
        )
    for need, least in {
        Need.TWO_IMAGES: 2 * passes,
        Need.TWO_IMAGES_PER_DOMAIN: 2 * passes * sources,
    }.items():
        if need in needs and batch < least:
            raise SfodError(
                f"'{needs[need]}' compares a batch's images, so SOLVER.IMS_PER_BATCH must be at "
                f"least {least}, not {batch}."
            )
