"""The losses over several domains and for self-training, against values worked out by hand."""

import math

import pytest
import torch

from sfod.losses import (
    BlendedPseudoLabel,
    CentroidAlignment,
    ClasswisePseudoLabel,
    ConditionalAdversarial,
    DomainAdversarial,
    DomainCoral,
    DomainMMD,
    EasyHardPatches,
    Rows,
)
from sfod.losses.multi_domain import ramp


def rows(features, **parts):
    features = torch.tensor(features, dtype=torch.float32)[:, None].requires_grad_()
    parts = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in parts.items()}
    return Rows(parts.pop("logits", torch.zeros(len(features), 2)), features, **parts)


def sure(*chances):
    """Logits that give class 0 these probabilities."""
    return torch.tensor([[p, 1 - p] for p in chances]).log()


def test_the_ramp():
    assert [ramp(0), ramp(0.1)] == pytest.approx([0, math.tanh(0.5)])


def test_distances_are_means_over_pairs_of_domains():
    three = rows([0, 2, 1, 3, 0, 4], domains=[0, 0, 1, 1, 2, 2])  # means 1, 2, 2; variances 2, 2, 8
    assert DomainCoral()(three).item() == pytest.approx((1 + 37 + 36) / 3)
    expected = sum(2 - 2 * math.exp(-(10.0**power)) for power in range(-3, 4))
    assert DomainMMD()(rows([0, 1], domains=[0, 1])).item() == pytest.approx(expected, 1e-5)


def test_dann_reverses_the_features_gradient():
    loss, target = DomainAdversarial(1), rows([1], source=rows([3]), progress=0.1)
    loss.discriminator = torch.nn.Identity()
    value = loss(target)
    value.backward()
    assert value.item() == pytest.approx((math.log1p(math.exp(-3)) + math.log1p(math.e)) / 2)
    assert target.features.grad.item() == pytest.approx(-math.tanh(0.5) / (1 + 1 / math.e) / 2)


def test_centroids_move_and_count_only_where_both_domains_have_the_class():
    loss = CentroidAlignment(2, 1)
    source = rows([1, 3, 50], labels=[0, 0, 1])
    assert loss(rows([5], logits=sure(0.9), source=source)).item() == pytest.approx(9 / 2, 1e-3)
    assert loss(rows([15], logits=sure(0.9), source=source)).item() == pytest.approx(36 / 2, 1e-3)


def test_ciddg_discriminates_by_class_and_weighs_cells_alike():
    loss = ConditionalAdversarial(2, 1, domains=2)
    for discriminator, chance in zip(loss.discriminators, (0.8, 0.4, 0.5)):
        discriminator[-1].weight.data.zero_()
        discriminator[-1].bias.data = sure(chance)[0]
    values = loss(rows([1, 2, 3, 4, 5], labels=[0, 0, 0, 1, -1], domains=[0, 0, 0, 1, 1]))
    assert values["class_wise"].item() == pytest.approx(-(math.log(0.8) + math.log(0.6)) / 2)
    assert values["global"].item() == pytest.approx(math.log(2))


def test_each_class_keeps_its_own_share_up_to_the_cap():
    teacher = Rows(sure(0.6, 0.7, 0.8, 0.85, 0.04, 0.03, 0.02, 0.01))
    loss = ClasswisePseudoLabel(2, share=0.5, cap=0.9)
    loss.refresh(lambda: [teacher])
    assert loss.thresholds.tolist() == pytest.approx([0.8, 0.9], abs=0.002)
    assert loss(Rows(torch.zeros(8, 2), teacher=teacher)).item() == pytest.approx(
        math.log(2) * 6 / 8
    )


@pytest.mark.parametrize("progress, chance", [(0.0, 0.3), (1.0, 0.7)])
def test_blended_labels_pass_from_teacher_to_student(progress, chance):
    value = BlendedPseudoLabel()(Rows(sure(0.3), teacher=Rows(sure(0.9)), progress=progress))
    assert value.item() == pytest.approx(-math.log(chance))


def test_patches_are_ranked_at_each_place_and_only_hard_ones_move():
    logits = sure(0.9, 0.6, 0.9, 0.6, 0.7, 0.7, 0.7, 0.7).requires_grad_()
    loss, pixels = EasyHardPatches(2, grid=2), Rows(logits, grid=(2, 2, 2))
    hard = [False, True, False, True, True, False, True, False]
    assert loss.split(pixels)[1].flatten().tolist() == hard
    loss(pixels)["model"].backward()
    assert logits.grad.any(dim=1).tolist() == hard and loss.discriminator[0].weight.grad is None
