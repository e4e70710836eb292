"""Expected values come from plain arithmetic on lists, or were worked out by hand."""

import copy
import subprocess
import sys
from dataclasses import replace
from math import exp, log, sqrt, tanh

import pytest
import torch
from pytest import approx

from sfod import LOSSES, losses
from sfod.losses import Rows
from sfod.losses.restoration import soft_bins
from sfod.modeling import Term

Z = [[2.0, 1.0, 0.0], [0.0, 0.5, 3.0]]
P = [[exp(z) / sum(map(exp, row)) for z in row] for row in Z]
K, D = 3, 4
ROW_LOSSES = [
    n
    for n, loss in LOSSES.items()
    if loss.__module__.startswith("sfod.")
    and not (isinstance(loss, type) and issubclass(loss, Term))
]
ROW_LOSSES.remove("easy_hard_patches")  # two opposed losses, and for pixels alone


def rows(logits=Z, **parts):
    parts = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in parts.items()}
    return Rows(torch.tensor(logits), **parts)


def entropy(p):
    return -sum(x * log(x) for x in p)


@pytest.mark.parametrize(
    "loss, expected",
    [
        (losses.entropy, 0.8324),
        (losses.hard_likelihood_ratio, -0.6867),
        (losses.soft_likelihood_ratio, 0.0272),
        (losses.generalized_cross_entropy, 0.3478),
        (losses.hard_pseudo_label, 0.4076),
        (losses.maximum_squares, -0.5105),
    ],
)
def test_one_row(loss, expected):
    assert loss(rows(Z[:1])).item() == approx(expected, abs=1e-4)


def test_information_maximization_is_weighted():
    mean = [0.75 * a + 0.25 * b for a, b in zip(*P)]
    expected = 0.75 * entropy(P[0]) + 0.25 * entropy(P[1]) - entropy(mean)
    assert losses.information_maximization(rows(weights=[3.0, 1.0])).item() == approx(
        expected, 1e-5
    )


def test_likelihood_ratio_keeps_its_gradient_where_p_rounds_to_one():
    logits = torch.tensor([[200.0, 0.0, 0.0]], requires_grad=True)
    loss = losses.hard_likelihood_ratio(Rows(logits))
    loss.backward()
    assert loss.item() == approx(log(2) - 200)
    assert logits.grad[0].tolist() == approx([-1, 0.5, 0.5], abs=1e-4)


def test_foreground_view_drops_the_background_and_weighs_by_it():
    view = rows().foreground()
    assert view.logits.tolist() == [[2, 1], [0, 0.5]]
    assert view.weights.tolist() == approx([1 - P[0][2], 1 - P[1][2]], 1e-5)


def test_pseudo_labels_come_from_the_teacher():
    taught = rows(teacher=rows(Z[::-1]))
    assert losses.hard_pseudo_label(taught, 0.8).item() == approx(-log(P[0][2]) / 2, 1e-5)
    kl = sum(t * log(t / s) for pair in ((P[1], P[0]), (P[0], P[1])) for t, s in zip(*pair)) / 2
    assert losses.SoftPseudoLabel()(taught).item() == approx(kl, 1e-5)
    sharp = [p * p / sum(q * q for q in P[0]) for p in P[0]]
    expected = sum(t * log(t / s) for t, s in zip(sharp, P[0]))
    assert losses.SoftPseudoLabel(0.5)(rows(Z[:1])).item() == approx(expected, 1e-4)


def test_class_distribution_runs_on():
    loss, q = losses.ClassDistribution(K, momentum=0.5), [1 / 3] * 3
    for _ in range(2):
        q = [(a + b) / 2 for a, b in zip(q, P[0])]
        assert loss(rows(Z[:1])).item() == approx(sum(x * log(3 * x) for x in q), 1e-4)


def test_information_entropy_counts_the_latest_predictions():
    loss = losses.InformationEntropy(K, size=2)
    loss(rows([Z[0], Z[0]]))
    loss(rows([Z[1]]))  # the queue now holds classes 2 and 0
    expected = sum(p * log(q) for p, q in zip(P[0], (2 / 5, 1 / 5, 2 / 5)))
    assert loss(rows(Z[:1])).item() == approx(expected, 1e-5)


def test_selective_entropy_follows_the_committee():
    flat = [1.0, 0.0, 0.0]  # agrees with row 0 only
    committee = (rows([flat, flat]), rows([Z[0], Z[0]]), rows([Z[1], Z[1]]))
    # Row 0 wins 2:1 and its last agreeing member gives Z[0]. Row 1 loses, last to Z[0] too.
    loss = losses.SelectiveEntropy()(rows(committee=committee, weights=[3.0, 1.0]))
    assert loss.item() == approx((3 - 1) / 4 * entropy(P[0]), 1e-5)


def test_selective_self_training_on_a_line_of_pixels():
    student = [Z[0], Z[1], Z[1]]  # reliable; beside a reliable pixel; beside none
    loss = losses.SelectiveSelfTraining(K, neighbor_weight=0.2, entropy_weight=0.3)
    loss.frequency.copy_(torch.tensor([0.5, 0.3, 0.2]))
    weight = -0.5 * log(0.5)
    terms = -weight * log(P[0][0]) - 0.2 / 8 * weight * log(P[1][0]) - 0.3 * entropy(P[1])
    spread = sum(p * log(q) for row in (P[0], P[1], P[1]) for p, q in zip(row, (0.5, 0.3, 0.2)))
    value = loss(rows(student, teacher=rows([Z[0]] * 3), grid=(1, 1, 3)))
    assert value.item() == approx((terms + 0.1 * spread) / 3, 1e-4)


def test_selective_self_training_trusts_the_confident_half_of_a_class():
    loss = losses.SelectiveSelfTraining(K, entropy_weight=0, diversity_weight=0)
    value = loss(rows([Z[0], [1.0, 0.9, 0.0]], teacher=rows([Z[1]] * 2)))
    assert value.item() == approx(-0.5 * log(3) * log(P[0][0]) / 2, 1e-4)


def test_centroids_overrule_a_stray_prediction_and_skip_absent_classes():
    features = [[9.0, 0.0], [9.0, 1.0], [0.0, 9.0], [1.0, 9.0], [9.0, 0.5]]
    logits = [[5.0, 0, 0], [5.0, 0, 0], [0, 5.0, 0], [0, 5.0, 0], [0.9, 1.0, 0]]
    batch, loss = rows(logits, features=features), losses.CentroidPseudoLabel(K, 2)
    loss.refresh(lambda: [batch])
    assert loss.assign(batch).tolist() == [0, 0, 1, 1, 0]
    expected = 4 * log(1 + 2 * exp(-5)) + log(exp(0.9) + exp(1) + 1) - 0.9
    assert loss(batch).item() == approx(expected / 5, 1e-4)
    assert not loss.centroids[2].any()


def test_local_structure_skips_rows_of_the_same_image():
    loss = losses.LocalStructure(K, 2, neighbors=1, size=16)
    loss(rows(features=[[1.0, 0.0], [1.0, 1.0]], groups=[0, 1]))
    value = loss(rows(Z[:1], features=[[1.0, 0.0]], groups=[0]))
    expected = -log(sum(a * b for a, b in zip(*P))) - entropy(P[0])
    assert value.item() == approx(expected, 1e-4)
    assert loss.bank_probs.any(dim=1).sum() == 2  # image 0's new row replaced its old one


def test_soft_bins_put_a_value_in_its_bin():
    bins = soft_bins(torch.tensor([-1, 0.06, 0.19, 0.94, 2, 0.5]), 0.001)
    assert bins[:5].argmax(dim=1).tolist() == [0, 1, 2, 8, 9]
    assert bins[5, 4:6].tolist() == approx([0.5, 0.5], abs=1e-3)


def test_feature_restoration_is_the_symmetric_kl_of_histograms():
    def batch(values):
        return rows([[0.0], [1.0]] * 2, features=[[v] for v in values])

    loss = losses.FeatureRestoration(1, 1, temperature=0.001)
    loss.fit(lambda: [batch([2.0, 2.0, 6.0, 6.0])])
    assert loss(batch([6.0, 2.0, 2.0, 6.0])).item() == approx(0, abs=1e-6)
    assert loss(batch([2.0, 6.0, 6.0, 6.0])).item() == approx(0.25 * log(2) + 0.25 * log(1.5), 1e-3)


def test_statistics_distance():
    features = torch.tensor([[1.0, 0.0], [3.0, 4.0]], dtype=torch.double, requires_grad=True)
    stored = torch.zeros(2), torch.ones(2)
    assert losses.statistics_distance(features, *stored).item() == 4 + 4 + 0 + 9
    assert torch.autograd.gradcheck(lambda x: losses.statistics_distance(x, *stored), features)


def test_coral_and_mmd():
    pair = rows(features=[[0.0], [2.0]], source=rows(features=[[1.0], [5.0]]))
    assert losses.Coral()(pair).item() == approx((1 - 3) ** 2 + (2 - 8) ** 2)

    def kernel(xs, ys):
        return sum(exp(-g * (x - y) ** 2) for x in xs for y in ys for g in (0.1, 1)) / 4

    expected = kernel((0, 2), (0, 2)) + kernel((1, 5), (1, 5)) - 2 * kernel((0, 2), (1, 5))
    assert losses.MMD((0.1, 1))(pair).item() == approx(expected, 1e-5)


def test_open_set_losses():
    o = [1 / (1 + exp(-z)) for z in Z[0]]
    assert losses.one_vs_all(rows(labels=[1, -1])).item() == approx(
        -log(o[1]) - log(1 - o[0]), 1e-5
    )
    expected = sum(entropy([x, 1 - x]) for x in o) / 3
    assert losses.open_set_entropy(rows(Z[:1])).item() == approx(expected, 1e-5)


def test_classifiers_seek_disagreement_and_features_agreement():
    loss = losses.ClassifierDiscrepancy(2, 1)
    for head, slope in zip(loss.heads, (1.0, -1.0)):
        head.load_state_dict({"weight": torch.tensor([[slope], [0.0]]), "bias": torch.zeros(2)})
    features = torch.tensor([[1.0]], requires_grad=True)
    value = loss(
        Rows(torch.zeros(1, 2), features, source=rows([[0.0, 0]], features=[[1.0]], labels=[0]))
    )
    p = 1 / (1 + exp(-1))
    assert value["target"].item() == approx(-2 * (2 * p - 1), 1e-5)
    assert value["source"].item() == approx(-log(p) - log(1 - p), 1e-5)
    value["target"].backward()
    assert features.grad.item() == approx(4 * p * (1 - p), 1e-5)  # descending shrinks the distance
    assert loss.heads[0].weight.grad[0].item() < 0  # descending steepens the head, widening it


def random_rows(count, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def one():
        return Rows(
            (2 * torch.randn(count, K, generator=generator)).to(dtype).requires_grad_(),
            (torch.randn(count, D, generator=generator) / sqrt(D)).to(dtype).requires_grad_(),
            weights=0.6 + 0.4 * torch.rand(count, generator=generator),
            labels=torch.arange(count) % K,
            groups=torch.arange(count) + 100 * seed,
            grid=(1, 1, count),
            domains=torch.arange(count) % 2,
        )

    return replace(one(), teacher=one(), committee=(one(), one(), one()), source=one())


def warmed_up(name, dtype=torch.float32):
    """The loss after it has seen some rows, and a function for its total."""
    torch.manual_seed(0)
    # Reversal makes a gradient differ from its function's on purpose; -1 undoes it.
    special = {
        "classifier_discrepancy": {"reversal": -1.0},
        "domain_adversarial": {"reversal": -1 / tanh(5)},
        "conditional_adversarial": {"reversal": -1 / tanh(5)},
        "feature_restoration": {"temperature": 0.1},
    }
    loss = LOSSES.build(name, special.get(name, {}), num_classes=K, feature_dim=D, domains=2)
    if isinstance(loss, torch.nn.Module):
        loss.to(dtype)
        getattr(loss, "fit", loss.refresh)(lambda: [random_rows(20, dtype, seed=1)])
        loss(random_rows(20, dtype, seed=1))

    def total(batch, loss=loss):
        value = loss(batch)
        return sum(value.values()) if isinstance(value, dict) else value

    return loss, total


@pytest.mark.parametrize("name", ROW_LOSSES)
def test_gradcheck(name):
    loss, total = warmed_up(name, torch.double)
    batch = random_rows(5, torch.double)

    def of(logits, features, member, source):
        committee = (*batch.committee[:2], replace(batch.committee[2], logits=member))
        parts = {"committee": committee, "source": replace(batch.source, features=source)}
        return total(replace(batch, logits=logits, features=features, **parts), copy.deepcopy(loss))

    inputs = (batch.logits, batch.features, batch.committee[2].logits, batch.source.features)
    assert torch.autograd.gradcheck(of, inputs)


@pytest.mark.parametrize("count", [0, 1, 6])
@pytest.mark.parametrize("name", ROW_LOSSES)
def test_finite_in_bfloat16(name, count):
    loss, total = warmed_up(name)
    batch = random_rows(count, torch.bfloat16)
    value = total(replace(batch, logits=batch.logits * 50))
    value.backward()  # attached even when empty
    assert value.dtype == torch.float32 and value.isfinite() and (count or value == 0)
    assert all(x.grad is None or x.grad.isfinite().all() for x in (batch.logits, batch.features))
    assert all(b.isfinite().all() for b in getattr(loss, "buffers", list)())


@pytest.mark.parametrize("name", [n for n in ROW_LOSSES if isinstance(LOSSES[n], type)])
def test_all_state_is_in_the_state_dict(name):
    loss, total = warmed_up(name)
    total(random_rows(9, torch.float32, seed=2))
    restored = warmed_up(name)[0]
    restored.load_state_dict(loss.state_dict())
    batch = random_rows(6, torch.float32)
    assert total(batch, restored) == total(batch)


def test_without_detectron2_losses_work_and_the_command_explains():
    code = (
        "import sys; sys.modules['detectron2'] = None\n"
        "import torch; from sfod.losses import Rows, entropy; from sfod_cli import main\n"
        "print(f'{entropy(Rows(torch.zeros(1, 2))):.4f}'); sys.exit(main(['check']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0.6931\n", 1)
    assert (
        "conda install -c conda-forge detectron2" in done.stderr and "Traceback" not in done.stderr
    )
