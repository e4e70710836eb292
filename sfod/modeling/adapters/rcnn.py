"""Faster, Mask, Keypoint and Cascade R-CNN, on a pyramid or a single map."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import StandardROIHeads
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from sfod.modeling.adapters.detector import (
    BoxOutputs,
    BoxSites,
    DetectorPass,
    StageOutputs,
    boxes_only,
)
from sfod.modeling.boxes import MATCH_IOU, best_overlap, gather_boxes, pad_batch, sample_rois
from sfod.modeling.fast.batched_heads import BatchedOutputLayers
from sfod.modeling.fast.sampled_rpn import ANCHOR_IGNORE_IOU, can_sample, sampled_losses
from sfod.registry import ADAPTERS


def _first(stages: Any) -> Any:
    """A cascade's first stage, which is the one that sees the proposals; or the only one."""
    return stages[0] if isinstance(stages, nn.ModuleList) else stages


def dense_heads(model: Any) -> list[str]:
    """Those of "mask" and "keypoint" for which a model has a head of detectron2's kind."""
    heads = getattr(model, "roi_heads", None)
    return [x for x in ("mask", "keypoint") if hasattr(getattr(heads, f"{x}_head", None), "layers")]


def _can_batch(heads: Any) -> bool:
    """Whether they are detectron2's own heads on sfod's faster layers, and choose their RoIs as
    `sample_rois` does."""
    return (
        type(heads) is StandardROIHeads
        and type(heads.box_predictor) is BatchedOutputLayers
        and heads.proposal_append_gt
        and heads.proposal_matcher.thresholds[1:-1] == [MATCH_IOU]
    )


@ADAPTERS.register("GeneralizedRCNN")
class RCNNPass(DetectorPass):
    @staticmethod
    def feature_dim(model: Any) -> int:
        return _first(model.roi_heads.box_predictor).cls_score.in_features

    @staticmethod
    def levels(model: Any) -> list[str]:
        return list(
            dict.fromkeys([*model.roi_heads.in_features, *model.proposal_generator.in_features])
        )

    @cached_property
    def _rpn(self) -> tuple[list[Boxes], list[Tensor], list[Tensor]]:
        """For each level: A anchors, objectness [B, A] and deltas [B, A, 4].

        They have no gradient if the loss can be had from the sampled anchors alone.
        """
        rpn = self.model.proposal_generator
        maps = [self.maps[name] for name in rpn.in_features]
        with torch.set_grad_enabled(torch.is_grad_enabled() and not can_sample(rpn)):
            logits, deltas = rpn.rpn_head(maps)
        return (
            rpn.anchor_generator(maps),
            [x.float().permute(0, 2, 3, 1).flatten(1) for x in logits],
            [x.float().permute(0, 2, 3, 1).reshape(len(x), -1, 4) for x in deltas],
        )

    @cached_property
    def _proposals(self) -> list[Instances]:
        # detectron2 raises on values that are not finite, and would leave other processes
        # waiting. Here they reach the losses, and every process skips the step.
        anchors, *outputs = self._rpn
        finite = ([x.detach().nan_to_num().clamp(-1e4, 1e4) for x in part] for part in outputs)
        return self.model.proposal_generator.predict_proposals(anchors, *finite, self.sizes)

    @property
    def _pooler(self) -> Any:
        heads = self.model.roi_heads
        return heads.pooler if hasattr(heads, "res5") else heads.box_pooler

    def _stage(self, boxes: list[Boxes], head: Any, predictor: Any) -> BoxOutputs:
        heads = self.model.roi_heads
        features = head(self._pooler([self.maps[name] for name in heads.in_features], boxes))
        features = features.mean(dim=(2, 3)) if hasattr(heads, "res5") else features.flatten(1)
        logits, deltas = predictor(features)
        return BoxOutputs(logits.float(), features, deltas.float().unflatten(1, (-1, 4)))

    def stages(self, boxes: list[Tensor]) -> list[StageOutputs]:
        heads = self.model.roi_heads
        if not isinstance(heads.box_predictor, nn.ModuleList):
            return super().stages(boxes)
        stages: list[StageOutputs] = []
        for head, predictor, matcher in zip(
            heads.box_head, heads.box_predictor, heads.proposal_matchers
        ):
            if stages:
                boxes = self._refined(stages[-1])
            outputs = self._stage([Boxes(x) for x in boxes], head, predictor)
            coder, min_iou = predictor.box2box_transform, matcher.thresholds[1]
            stages.append(StageOutputs(boxes, outputs, coder, min_iou))
        return stages

    def _refined(self, stage: StageOutputs) -> list[Tensor]:
        """A cascade stage's boxes, moved by its deltas. A box that would vanish stays as it is."""
        refined = []
        deltas = stage.outputs.deltas.detach()[:, 0].split([len(x) for x in stage.boxes])
        for old, delta, size in zip(stage.boxes, deltas, self.sizes):
            new = Boxes(stage.box_coder.apply_deltas(delta, old).nan_to_num())
            new.clip(size)
            refined.append(new.tensor.where(new.nonempty()[:, None], old))
        return refined

    def _head(self, boxes: list[Boxes]) -> BoxOutputs:
        heads = self.model.roi_heads
        if not isinstance(heads.box_predictor, nn.ModuleList):
            head = heads.res5 if hasattr(heads, "res5") else heads.box_head
            return self._stage(boxes, head, heads.box_predictor)
        # As at test time, a cascade's probabilities are the mean of its stages'.
        stages = [stage.outputs for stage in self.stages([x.tensor for x in boxes])]
        log_probs = torch.stack([stage.logits.log_softmax(dim=1) for stage in stages])
        logits = log_probs.logsumexp(dim=0) - math.log(len(stages))
        return BoxOutputs(logits, stages[0].features, stages[0].deltas)

    def dense_logits(self, boxes: list[Boxes]) -> dict[str, Tensor]:
        """The outputs [R, K, S, S] of the "mask" and "keypoint" heads on `boxes` in view pixels."""
        heads, logits = self.model.roi_heads, {}
        for name in dense_heads(self.model):
            if hasattr(heads, "res5"):
                features = heads.res5(
                    heads.pooler([self.maps[x] for x in heads.in_features], boxes)
                )
            else:
                maps = [self.maps[x] for x in getattr(heads, f"{name}_in_features")]
                features = getattr(heads, f"{name}_pooler")(maps, boxes)
            logits[name] = getattr(heads, f"{name}_head").layers(features).float()
        return logits

    @cached_property
    def _on_proposals(self) -> BoxOutputs:
        return self._head([proposals.proposal_boxes for proposals in self._proposals])

    @property
    def box_coder(self) -> Any:
        return _first(self.model.roi_heads.box_predictor).box2box_transform

    def candidates(self, count: int) -> list[Tensor]:
        return [proposals.proposal_boxes.tensor for proposals in self._proposals]

    def predict(self, sites: BoxSites) -> BoxOutputs:
        if sites.owner is not self or "_on_proposals" not in vars(self):
            return self._head(self.view_boxes(sites))
        counts, known = [len(proposals) for proposals in self._proposals], self._on_proposals
        rows = torch.cat([index + sum(counts[:i]) for i, index in enumerate(sites.indices)])
        return BoxOutputs(known.logits[rows], known.features[rows], known.deltas[rows])

    def site_levels(self, sites: BoxSites) -> Tensor:
        pooler = self._pooler
        return assign_boxes_to_levels(
            [Boxes.cat(self.view_boxes(sites))],
            pooler.min_level,
            pooler.max_level,
            pooler.canonical_box_size,
            pooler.canonical_level,
        )

    def detections(self) -> list[Instances]:
        heads = self.model.roi_heads
        if isinstance(heads.box_predictor, nn.ModuleList):
            with boxes_only(heads):
                return heads(self.padded, self.maps, self._proposals)[0]
        predictions = (self._on_proposals.logits, self._on_proposals.deltas.flatten(1))
        return heads.box_predictor.inference(predictions, self._proposals)[0]

    def _rpn_losses(self, objects: list[Instances], ignored: list[Tensor]) -> dict[str, Tensor]:
        rpn = self.model.proposal_generator
        anchors, logits, deltas = self._rpn
        all_anchors = Boxes.cat(anchors)
        if can_sample(rpn):
            maps, boxes = [self.maps[x] for x in rpn.in_features], [x.gt_boxes for x in objects]
            return sampled_losses(rpn, maps, all_anchors, boxes, ignored)

        labels, matched = rpn.label_and_sample_anchors(anchors, objects)
        for own, regions in zip(labels, ignored):
            background = (own == 0).nonzero()[:, 0]
            overlap, _ = best_overlap(all_anchors.tensor[background], regions)
            own[background[overlap > ANCHOR_IGNORE_IOU]] = -1
        return rpn.losses(anchors, logits, labels, deltas, matched)

    def _batched_head_losses(
        self, objects: list[Instances], ignored: list[Tensor]
    ) -> dict[str, Tensor]:
        """The box head's own losses, on RoIs that are sampled for all images at once."""
        heads, device = self.model.roi_heads, self.images[0].device
        # One more empty box gives an image without objects something to match.
        truth = F.pad(pad_batch([x.gt_boxes.tensor for x in objects], device), (0, 0, 0, 1))
        classes = F.pad(pad_batch([x.gt_classes for x in objects], device), (0, 1))
        boxes, in_sample = sample_rois(
            pad_batch([x.proposal_boxes.tensor for x in self._proposals], device),
            truth,
            pad_batch(ignored, device),
            heads.batch_size_per_image,
            heads.positive_fraction,
        )
        overlap, nearest = best_overlap(boxes, truth)
        labels = classes.gather(1, nearest).masked_fill(overlap < MATCH_IOU, heads.num_classes)
        outputs = self._head([Boxes(own) for own in boxes])
        rows = in_sample.flatten().nonzero()[:, 0]
        rois = Instances(
            self.sizes[0],
            proposal_boxes=Boxes(boxes.flatten(0, 1)),
            gt_boxes=Boxes(gather_boxes(truth, nearest).flatten(0, 1)),
            gt_classes=labels.flatten(),
        )
        predictions = (x.flatten(1).index_select(0, rows) for x in (outputs.logits, outputs.deltas))
        return heads.box_predictor.losses(tuple(predictions), [rois[rows]])

    def box_losses(
        self, objects: list[Instances], ignored: list[Tensor], heads: bool
    ) -> dict[str, Tensor]:
        losses = self._rpn_losses(objects, ignored)
        if not heads:
            return losses
        if _can_batch(self.model.roi_heads):
            return losses | self._batched_head_losses(objects, ignored)

        proposals = []
        for found, truth, regions in zip(self._proposals, objects, ignored):
            boxes = found.proposal_boxes.tensor
            on_object = best_overlap(boxes, truth.gt_boxes.tensor)[0] >= MATCH_IOU
            proposals.append(found[on_object | (best_overlap(boxes, regions)[0] < MATCH_IOU)])
        with boxes_only(self.model.roi_heads):
            return losses | self.model.roi_heads(self.padded, self.maps, proposals, objects)[1]
