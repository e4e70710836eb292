"""Small detectors of each kind that users bring, with random weights."""

import pickle

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from support import SHRINK, flat, write

STAGES = ["res2", "res3", "res4", "res5"]
FPN = {
    "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
    "MODEL.RESNETS.OUT_FEATURES": STAGES,
    "MODEL.FPN.IN_FEATURES": STAGES,
    "MODEL.ANCHOR_GENERATOR.SIZES": [[16]],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5", "p6"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3", "p4", "p5"],
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
}
MASK = {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.CONV_DIM": 8}
FEW_BOXES = {"TEST.DETECTIONS_PER_IMAGE": 10}  # each may have a mask to paste
DETECTORS = {
    "fpn": FPN,
    "fpn_sync_bn": FPN | {"MODEL.RESNETS.NORM": "SyncBN", "MODEL.FPN.NORM": "SyncBN"},
    "c4": {},
    "c4_bn": {"MODEL.RESNETS.NORM": "BN"},
    "dc5": {key: value for key, value in FPN.items() if "ROI_" in key}
    | {"MODEL.RESNETS.RES5_DILATION": 2}
    | {f"MODEL.{key}_FEATURES": ["res5"] for key in ("RESNETS.OUT", "RPN.IN", "ROI_HEADS.IN")},
    "mask": FPN | MASK,
    "mask_c4": MASK,
    "keypoint": FPN | {"MODEL.KEYPOINT_ON": True, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,)},
    "one_channel": FPN | {"MODEL.PIXEL_MEAN": [110.0], "INPUT.FORMAT": "L"},
    "cascade": FPN
    | MASK
    | {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True},
    "retinanet": {
        "MODEL.META_ARCHITECTURE": "RetinaNet",
        "MODEL.BACKBONE.NAME": "build_retinanet_resnet_fpn_backbone",
        "MODEL.RESNETS.OUT_FEATURES": STAGES[1:],
        "MODEL.FPN.IN_FEATURES": STAGES[1:],
        "MODEL.ANCHOR_GENERATOR.SIZES": [[24]],
        "MODEL.RETINANET.NUM_CLASSES": 3,
        "MODEL.RETINANET.PRIOR_PROB": 0.3,
    },
}


def stock_detector(kind, folder, **more):
    """A BGR detector as the model zoo ships one: a full config dump, and arrays in a pickle."""
    cfg = get_cfg()
    sizes = {key: value for key, value in SHRINK.items() if not key.startswith("SFOD")}
    cfg.merge_from_list(
        flat(
            sizes
            | DETECTORS[kind]
            | more
            | {"MODEL.DEVICE": "cpu", "MODEL.ROI_HEADS.NUM_CLASSES": 3}
        )
    )
    cfg.MODEL.PIXEL_STD = [57.0] * len(cfg.MODEL.PIXEL_MEAN)
    torch.manual_seed(0)
    state = build_model(cfg).state_dict()
    for key in state:
        if key.endswith("conv3.norm.weight"):
            state[key] *= 0.1  # random residual branches would grow without bound
    arrays = {key: value.numpy() for key, value in state.items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.0"] = np.zeros((3, 4))
    (folder / "zoo.pkl").write_bytes(
        pickle.dumps({"model": arrays, "__author__": "zoo"}, protocol=2)
    )
    return (
        cfg,
        state,
        {"config": write(folder / "config.yaml", cfg.dump()), "weights": folder / "zoo.pkl"},
    )
