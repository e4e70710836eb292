"""The baselines of tools/benchmark.py: each job as papers write it, from stock detectron2 parts.

They run in float32 on a CPU and under autocast on a GPU, with views made by PIL in the loader.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
    build_detection_train_loader,
)
from detectron2.engine import DefaultPredictor
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import BoxMode, Instances
from PIL import Image, ImageFilter
from torch import Tensor, nn
from torchvision import transforms
from torchvision.ops import roi_align

from sfod.data.classes import Labels
from sfod.data.images import image_size
from sfod.losses import scale_gradient
from sfod.methods import Domains
from sfod.modeling import Learner

Step = Callable[[int], object]
Record = dict[str, Any]


class TwoViews:
    """detectron2's mapper, plus the usual strong view."""

    def __init__(self, cfg: CfgNode) -> None:
        self.weak = DatasetMapper(cfg)
        jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4)], 0.8)
        self.colour = transforms.Compose([jitter, transforms.RandomGrayscale(0.2)])

    def __call__(self, record: Record) -> Record:
        record = self.weak(record)
        picture = self.colour(Image.fromarray(record["image"].permute(1, 2, 0).numpy()))
        if np.random.rand() < 0.5:
            picture = picture.filter(ImageFilter.GaussianBlur(np.random.uniform(0.1, 2)))
        return record | {"strong": torch.from_numpy(np.array(picture)).permute(2, 0, 1)}


def detector(cfg: CfgNode, state: dict[str, Tensor]) -> Any:
    """In training mode, with stored statistics as in the recipes."""
    model = GeneralizedRCNN(cfg).to(cfg.MODEL.DEVICE)
    model.load_state_dict(state)
    model.backbone.eval()
    return model


def dataset_dicts(labels: Labels) -> list[Record]:
    """A labelled data set in detectron2's form."""
    records = []
    for index, frame in enumerate(labels.frames):
        boxes, classes, kinds = (part.tolist() for part in labels.boxes(frame))
        objects = [
            {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": k, "iscrowd": int(kind > 0)}
            for box, k, kind in zip(boxes, classes, kinds)
            if k >= 0
        ]
        size = dict(zip(("height", "width"), image_size(frame.file_name)))
        records.append(
            {"file_name": frame.file_name, "image_id": index, "annotations": objects, **size}
        )
    return records


class Stock:
    """One method's step. sfod's `learner` only lends its weights and its discriminators."""

    def __init__(self, cfg: CfgNode, learner: Learner, domains: Domains) -> None:
        self.cfg, self.strides, self.rois = cfg, learner.strides, learner.rois
        self.student = detector(cfg, learner.student.state_dict())
        self.teacher = copy.deepcopy(self.student).eval() if cfg.SFOD.EMA else None
        self.image_judges = nn.ModuleDict(
            {level: _plain(judge) for level, judge in learner.image_discriminators.items()}
        )
        self.instance_judges = learner.instance_discriminators
        trained = nn.ModuleList([self.student, self.image_judges, self.instance_judges])
        kind: Any = torch.optim.AdamW if cfg.SFOD.OPTIMIZER == "adamw" else torch.optim.SGD
        extra = {} if cfg.SFOD.OPTIMIZER == "adamw" else {"momentum": cfg.SOLVER.MOMENTUM}
        self.optimizer = kind(trained.parameters(), cfg.SOLVER.BASE_LR, **extra)
        mapper = TwoViews(cfg) if cfg.SFOD.RECIPE == "mean_teacher" else DatasetMapper(cfg)
        self.target = self._batches([{"file_name": f} for f in domains.deployed.files], mapper)
        if domains.source is not None:
            self.source = self._batches(dataset_dicts(domains.source.datasets[0]), mapper)

    def _batches(self, records: list[Record], mapper: Any) -> Iterator[list[Record]]:
        return iter(build_detection_train_loader(self.cfg, mapper=mapper, dataset=records))

    def __call__(self, number: int) -> None:
        device = self.student.device.type
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = getattr(self, self.cfg.SFOD.RECIPE)(next(self.target))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.teacher is not None:
            old, new, ema = self.teacher.state_dict(), self.student.state_dict(), self.cfg.SFOD.EMA
            self.teacher.load_state_dict({k: old[k] * ema + new[k] * (1 - ema) for k in old})

    def mean_teacher(self, batch: list[Record]) -> Tensor:
        assert self.teacher is not None
        with torch.no_grad():
            detections = self.teacher.inference(batch, do_postprocess=False)
        inputs = []
        for record, found in zip(batch, detections):
            sure = found[found.scores >= self.cfg.SFOD.LABELER.threshold.score]
            labels = Instances(
                sure.image_size, gt_boxes=sure.pred_boxes, gt_classes=sure.pred_classes
            )
            inputs.append({"image": record["strong"], "instances": labels})
        return torch.stack(list(self.student(inputs).values())).sum()

    def soap(self, batch: list[Record]) -> Tensor:
        assert self.teacher is not None
        mean = torch.stack([record["image"] for record in batch]).float().mean(dim=0)
        perturbed = [{"image": 0.8 * record["image"] + 0.2 * mean} for record in batch]
        with torch.no_grad():
            images = self.teacher.preprocess_image(batch)
            plain = self.teacher.backbone(images.tensor)
            boxes = self._boxes(self.teacher.proposal_generator(images, plain)[0])
            taught = _pooled(self.teacher, plain, boxes)
            target = self.teacher.roi_heads.box_predictor(taught)[0].softmax(dim=1)
        maps = self.student.backbone(self.student.preprocess_image(perturbed).tensor)
        features = _pooled(self.student, maps, boxes)
        loss = F.cross_entropy(self.student.roi_heads.box_predictor(features)[0], target)
        for label, side in enumerate([(maps, features), (plain, taught)]):
            loss = loss + _domain_loss(*self._judge(*side, boxes, -0.1), label)
        return loss / 10

    def da_faster(self, batch: list[Record]) -> Tensor:
        model, losses = self.student, []
        for label, records in enumerate([batch, next(self.source)]):
            images = model.preprocess_image(records)
            maps = model.backbone(images.tensor)
            truth = [x["instances"].to(model.device) for x in records] if label else None
            proposals, own = model.proposal_generator.train(bool(label))(images, maps, truth)
            if truth:
                losses += (own | model.roi_heads(images, maps, proposals, truth)[1]).values()
            boxes = self._boxes(proposals)
            side = (maps, _pooled(model, maps, boxes), boxes)
            losses.append(_domain_loss(*self._judge(*side, -0.1), label) / 2)
            by_level, by_roi = self._judge(*side, 0.1)
            inside = [
                roi_align(x.sigmoid(), [b.tensor for b in boxes], 7, 1 / stride, 2, True)
                for x, stride in zip(by_level, self.strides.values())
            ]
            local = torch.cat(inside, 1).mean(dim=(2, 3)).gather(1, self._levels(boxes)[:, None])
            losses.append((local[:, 0] - by_roi.sigmoid()).abs().mean() / 20)
        return torch.stack(losses).sum()

    def _boxes(self, proposals: Sequence[Instances]) -> list[Any]:
        return [found.proposal_boxes[: self.rois] for found in proposals]

    def _levels(self, boxes: list[Any]) -> Tensor:
        pooler = self.student.roi_heads.box_pooler
        return assign_boxes_to_levels(boxes, pooler.min_level, pooler.max_level, 224, 4)

    def _judge(
        self, maps: dict[str, Tensor], features: Tensor, boxes: list[Any], scale: float
    ) -> tuple[list[Tensor], Tensor]:
        by_level = [judge(scale_gradient(maps[k], scale)) for k, judge in self.image_judges.items()]
        levels = self._levels(boxes).clamp(max=len(self.instance_judges) - 1)
        by_roi, features = torch.zeros_like(levels).float(), scale_gradient(features, scale)
        for level, judge in enumerate(self.instance_judges):
            by_roi[levels == level] = judge(features[levels == level]).float().flatten()
        return by_level, by_roi


def _plain(judge: Any) -> nn.Module:
    """An image discriminator as PyTorch's own convolutions."""

    def plain(layer: Any) -> nn.Module:
        if not hasattr(layer, "weight"):
            return layer
        outputs, inputs, size = (*layer.weight.shape, 1)[:3]
        return nn.Conv2d(inputs, outputs, size, padding=size // 2, device=layer.weight.device)

    return nn.Sequential(*map(plain, judge))


def _pooled(model: Any, maps: dict[str, Tensor], boxes: list[Any]) -> Tensor:
    heads = model.roi_heads
    return heads.box_head(heads.box_pooler([maps[name] for name in heads.in_features], boxes))


def _domain_loss(by_level: list[Tensor], by_roi: Tensor, label: int) -> Tensor:
    *image, instance = (
        F.binary_cross_entropy_with_logits(x, torch.full_like(x, label))
        for x in (*by_level, by_roi)
    )
    return torch.stack(image).mean() + instance


def evaluate(cfg: CfgNode, state: dict[str, Tensor], labels: Labels, folder: str) -> float:
    """AP50, by `inference_on_dataset` with `COCOEvaluator`."""
    records = dataset_dicts(labels)
    DatasetCatalog.register("benchmark", lambda: records)
    MetadataCatalog.get("benchmark").thing_classes = list(labels.classes)
    loader = build_detection_test_loader(cfg, "benchmark")
    evaluator = COCOEvaluator("benchmark", output_dir=folder)
    return inference_on_dataset(detector(cfg, state).eval(), loader, evaluator)["bbox"]["AP50"]


def predict(cfg: CfgNode, path: Path) -> int:
    """`DefaultPredictor` on a folder's images or a video's frames. Returns their number."""
    frames: Iterator[Any]
    if path.is_dir():
        frames = (cv2.imread(str(file)) for file in sorted(path.iterdir()))
    else:
        frames = _video_frames(path)
    cfg.DATASETS.TEST = ("footage",)  # detectron2 0.6 reads a name there
    predictor = DefaultPredictor(cfg)
    return len([predictor(frame)["instances"].to("cpu") for frame in frames])


def _video_frames(path: Path) -> Iterator[Any]:
    video = cv2.VideoCapture(str(path))
    while (frame := video.read()[1]) is not None:
        yield frame
