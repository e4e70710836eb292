"""What defines each layer of the catalogue, against values worked out by hand."""

import math

import pytest
import torch
import torch.nn.functional as F
from detectron2.structures import ImageList
from detectron2.utils.events import EventStorage
from support import ROOT, SHRINK, changed, flat
from torch import nn

from sfod import SfodError
from sfod.config import training_config
from sfod.modeling import Learner, Step
from sfod.modeling.adapters.batch import Batch
from sfod.modeling.build import build_plain
from sfod.modeling.layers import attach, layers_of
from sfod.research.gta.fourier import swap_amplitudes
from sfod.research.projection.target_projection import elbow
from sfod.research.seg_sfda.generated_distillation import dual_attention
from sfod.research.shared.domain_norm import DomainNorm
from sfod.research.shared.model_parts import restrict_gradient
from sfod.research.stylized.stylize import Stylize, adain
from sfod.solver.optimizers import build_optimizers

PACS, CAMVID = (ROOT / f"configs/benchmarks/{name}.yaml" for name in ("pacs", "camvid"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with EventStorage():
        yield


def config(recipe, *overrides, file=PACS):
    return training_config(
        file, [*flat(SHRINK), "MODEL.DEVICE", "cpu", "SFOD.RECIPE", recipe, *overrides]
    )


def learner(recipe, *overrides, file=PACS, carried=False):
    cfg = config(recipe, *overrides, file=file)
    model = build_plain(cfg)
    for name, value in model.state_dict().items():  # as if trained
        if name.endswith(("running_mean", "bn2.weight")):
            value.uniform_(-0.3, -0.1)
    if carried:
        attach(cfg, model, cfg.SFOD.LAYERS, fresh=False)
    return Learner(cfg, model)


def images(domains, labeled=True):
    """Noise whose brightness tells its domain."""
    records = [{"image": torch.rand(3, 64, 64) * 60 + 80 * domain} for domain in domains]
    extra = ({"label": i % 2, "domain": d} if labeled else {} for i, d in enumerate(domains))
    return [record | more for record, more in zip(records, extra)]


def layer(model):
    return next(iter(layers_of(model.student).values()))


def described(batch, x, domains=None, sizes=None):
    batch.describe(ImageList(x, sizes or [x.shape[2:]] * len(x)), domains or [0] * len(x))
    return x


def reached(loss, model):
    """The names of the parameters that a loss has a gradient for."""
    model.zero_grad()
    loss.backward(retain_graph=True)
    return {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}


def logits(model, inputs):
    with torch.no_grad():
        return torch.stack([output["logits"] for output in model.eval()(inputs)])


def test_moments_leave_the_padding_out():
    batch, x = Batch(), torch.tensor([[[[1.0, 3, 99, 99]]], [[[0.0, 0, 4, 4]]]])
    mean, variance = batch.moments(described(batch, x, sizes=[(1, 2), (1, 4)]))
    assert (mean.tolist(), variance.tolist()) == ([[2], [2]], [[1], [4]])


def test_a_gradient_for_some_parameters_only():
    a, b = (torch.tensor(value, requires_grad=True) for value in (2.0, 3.0))
    loss = restrict_gradient(a * b, [a])
    loss.backward()
    assert (loss, a.grad, b.grad) == (6, 3, None)


def test_mixstyle_mixes_means_and_deviations_and_keeps_content():
    mix = layer(learner("mixstyle", "SFOD.LAYERS.mixstyle.alpha", 1e6))  # half and half
    x = described(mix.batch, torch.tensor([[[[-1.0, 1]]], [[[13.0, 7]]]]))
    assert mix.shuffle(x).flatten().tolist() == pytest.approx([3, 7, 7, 3], abs=0.02)


def test_patch_swap_permutes_the_patches_statistics():
    swap = layer(learner("cpss_source"))
    x = described(swap.batch, torch.randn(2, 1, 6, 6) + torch.arange(72.0).view(2, 1, 6, 6))
    before, after = (F.avg_pool2d(maps, 3).flatten() for maps in (x, swap.shuffle(x)))
    assert not torch.allclose(before, after, atol=1)
    torch.testing.assert_close(before.sort().values, after.sort().values, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "srm",
        "input_transform",
        "modular_blocks",
        "dsbn",
        "transnorm",
        "mda",
        "bne",
        "domain_prototypes",
        "mixstyle",
        "sagnet",
    ],
)
def test_a_trained_model_predicts_the_same_with_the_layer_added(name):
    model, inputs = learner("erm").student, images([0, 1])
    before = logits(model, inputs)
    attach(config("erm"), model, {name: {}})
    torch.testing.assert_close(logits(model, inputs), before, atol=1e-4, rtol=1e-4)


def test_srm_gates_by_mean_and_deviation():
    gate = layer(learner("srm")).gates[0]
    gate.weight.data = torch.tensor([[1.0], [-2.0]]).expand_as(gate.weight).clone()
    x = described(gate.batch, torch.tensor([0.0, 2]).expand(1, len(gate.bias), 1, 2))
    assert gate(None, None, x)[0, 0, 0, 1].item() == pytest.approx(2 * 2 / (1 + math.e), 1e-4)


def test_sagnets_losses_reach_only_their_own_parameters():
    model = learner("sagnet")
    losses = model(images([0, 1, 2]))
    assert all("style_branch" in name for name in reached(losses["loss_sagnet_style"], model))
    early = reached(losses["loss_sagnet_adversarial"], model)
    assert early and all(model.get_parameter(name).dim() == 1 for name in early)
    assert not any(part in name for name in early for part in ("layer3", "layer4", "sfod_layers"))
    assert not any("sagnet" in key for key in model.plain_state())


def test_the_rotation_loss_stops_at_the_shared_stages():
    model = learner("ttt", carried=True)
    names = reached(model(images([0], labeled=False))["loss_rotation_head"], model)
    parts = {name.split(".")[2] for name in names}
    assert parts == {"conv1", "bn1", "layer1", "layer2", "rotation_head"}


def test_a_second_stage_refuses_a_model_without_its_first():
    with pytest.raises(SfodError, match="RECIPE gsfda_source"):
        learner("gsfda")


def test_domain_attention_keeps_the_source_prediction_through_adaptation():
    still = ["SFOD.SCOPE", "none", "SFOD.NORM.BATCH_STATISTICS", False, "SOLVER.BASE_LR", 0.01]
    model, inputs = learner("gsfda", *still, carried=True), images([0, 1, 2], labeled=False)
    layer(model).embeddings.data.sign_()

    def both():
        return [logits(model, inputs) for layer(model).domain in ("source", "target")]

    before, (optimizer,) = both(), build_optimizers(config("gsfda", *still), model)
    model.train()(inputs)["loss_local_structure"].backward()
    optimizer.step()
    assert [torch.allclose(a, b, atol=1e-6) for a, b in zip(before, both())] == [True, False]


def test_test_statistics_are_training_modes_and_are_not_kept():
    model, inputs = learner("target_norm").student, images([0, 1, 2])
    state = {key: value.clone() for key, value in model.state_dict().items()}
    predicted = logits(model, inputs)
    assert not changed(state, model.state_dict())
    batch = model.preprocess_image([record["image"] for record in inputs]).tensor
    torch.testing.assert_close(
        predicted, model.train().head(model.backbone(batch)), atol=1e-3, rtol=1e-3
    )


def one_norm(recipe, x, domains, *overrides):
    """A one-channel norm under the recipe's layer, told of the batch `x` [N][positions]."""
    owner = layer(learner(recipe, *overrides))
    x = described(owner.batch, torch.tensor(x)[:, None, None], domains)
    owner._route(None, None)
    return owner, DomainNorm(nn.BatchNorm2d(1, eps=1e-9), owner, owner.branches, owner.private), x


def test_dsbn_normalises_each_domain_by_itself():
    _, norm, x = one_norm("dsbn_source", [[0.0, 2], [10, 30]], [0, -1])
    norm.bias.data[-1] = 5
    assert norm(x).flatten().tolist() == pytest.approx([-1, 1, 4, 6])
    assert norm.running_mean.flatten().tolist() == pytest.approx([0.1, 0, 0, 2])


def test_dson_mixes_batch_and_instance_moments():
    _, norm, x = one_norm("dson", [[0.0, 2], [4, 6]], [1, 1], "SFOD.LAYERS.dson.start", 0.5)
    # The first image: mean (3 + 1) / 2, variance (5 + 1) / 2.
    assert norm(x)[0].flatten().tolist() == pytest.approx([-2 / 3**0.5, 0], abs=1e-5)


def test_mda_weighs_statistics_and_outputs_by_the_shares():
    owner, norm, x = one_norm("mda", [[0.0, 0], [3, 3]], [0, 0])
    owner.shares = torch.tensor([[1, 0, 0, 0], [0.5, 0.5, 0, 0]])
    # The first domain holds 0 twice as much as 3: mean 1, variance 2. The second holds only 3.
    assert norm(x)[:, 0, 0, 0].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=0.01)


def test_transnorm_favours_the_channels_that_agree():
    owner = layer(learner("transnorm"))
    norm = DomainNorm(nn.BatchNorm2d(2, eps=1e-9), owner, 2, False)
    norm.running_mean[1, 1] = 1  # distances 0 and 1, so α is 4/3 and 2/3
    assert owner.adjust(norm, 0, 1, None)[2].tolist() == pytest.approx([7 / 6, 5 / 6])


def test_bne_weighs_branches_by_inverse_distance():
    owner, norm, x = one_norm("bne", [[-1.0, 1]], [-1])
    norm.running_mean[:, 0], norm.running_var[:, 0] = torch.tensor([[1.0, 2, 0], [1, 1, 9]])
    weights = owner.weights(lambda _: norm.eval()(x), [None])  # distances 1, 4 and 4
    assert weights[0].tolist() == pytest.approx([2 / 3, 1 / 6, 1 / 6], abs=1e-5)


def test_the_open_head_rejects_by_the_predicted_class():
    model = learner("ovanet")
    model.student.head.bias.data[3] = 99
    for sign in (1, -1):
        layer(model).open_set.head.weight.data.fill_(-sign)[3] = sign  # features are positive
        assert model.eval()(images([0]))[0]["unknown"] == (sign < 0)


def test_a_prediction_depends_on_its_own_domains_prototype_alone():
    model, (first, *others) = learner("prototypes").eval(), images([0, 0, 1, 2])
    nn.init.normal_(layer(model).mlp[-1].weight)
    alone, with_own, with_foreign = (
        model.run(model.student, [first, *more]).rows(None).logits[0]
        for more in ([], [others[2] | {"domain": 0}], others[1:])
    )
    assert torch.allclose(alone, with_foreign, atol=1e-5) and not torch.allclose(
        alone, with_own, atol=1e-3
    )


def test_projection_finds_the_generated_feature_at_the_elbow():
    assert elbow(torch.tensor([[9.0], [5], [1], [0.9], [0.8]])).tolist() == [2]
    projection = layer(learner("projection"))
    projection.generator = nn.Linear(32, 3)
    projection.generator.weight.data[2] = projection.generator.bias.data[2] = 0
    (found,) = projection.project(torch.tensor([[1.0, 1, 1]]))
    assert found[2] == 0 and F.cosine_similarity(found[:2], torch.ones(2), dim=0) > 0.9


def test_modular_blocks_adapt_by_their_mixtures_alone():
    model = learner("modular", carried=True)
    nn.init.normal_(layer(model).outer)
    build_optimizers(config("modular"), model)
    (loss,) = model(images([0, 1], labeled=False)).values()
    assert reached(loss, model) == {"student.sfod_layers.modular_blocks.mixtures"}


def test_latent_domains_find_the_styles_and_keep_their_numbers():
    model, inputs = learner("latent_domains").eval(), images([0, 0, 1, 1, 2, 2])
    clusters, found = layer(model), []
    for order in (inputs, inputs[::-1]):
        with torch.no_grad():
            clusters.refresh(lambda order=order: [model.run(model.student, order)])
        found.append(clusters.assign(clusters._style(model.run(model.student, inputs))).tolist())
    assert found[0] == found[1] and found[0][::2] == found[0][1::2] and len(set(found[0])) == 3


def test_dualadapts_roles_train_their_own_parts():
    model = learner("dualadapt")
    losses = model([*images([0, 1, 2]), *images([1, 2], labeled=False)])
    client, server = (
        reached(losses[f"loss_local_classifiers_{r}"], model) for r in ("client", "server")
    )
    assert client and all("local_classifiers.heads.0" in name for name in client)
    assert server and all(name.startswith("student.backbone") for name in server)
    near = torch.randn(40, model.student.head.in_features)
    layer(model).fit({0: near})
    assert layer(model).likelihood(0, torch.stack([near[0] + 9, near[0]])).tolist() == [0, 1]


def test_each_head_skips_its_own_group_and_the_surest_is_chosen(monkeypatch):
    model = learner("gta_source", file=CAMVID)
    inputs = [x | {"sem_seg": torch.randint(11, (64, 64))} for x in images([0, 0])]
    monkeypatch.setattr(torch, "randint", lambda high, size: torch.full(size, 2))
    names = reached(model(inputs)["loss_head_ensemble_heads"], model)
    assert {name.split(".")[4] for name in names if ".heads." in name} == {"0", "1", "3"}
    layer(model).heads[1].predictor.bias.data[5] = 50
    layer(model).choose(model.student, lambda: [model.run(model.student, inputs)])
    assert model.student.sem_seg_head.predictor.bias[5] == 50


def test_swapped_amplitudes_bring_the_others_colour():
    image, other = torch.rand(3, 16, 16) / 4, torch.full((3, 8, 8), 0.6)
    torch.testing.assert_close(
        swap_amplitudes(image, other, 0), image - image.mean((1, 2), True) + 0.6
    )


def test_mldg_takes_the_second_gradient_after_a_step_on_the_first():
    still = [
        "SFOD.NORM.BATCH_STATISTICS",
        False,
        "SFOD.LOSSES.meta_learning",
        {"inner_rate": 0.1, "weight": 1},
    ]
    model, inputs = learner("mldg", *still), images([0, 1])
    student, before = model.student, model.plain_state()
    losses = model(inputs)
    assert not changed(before, model.plain_state())
    sum(losses.values()).backward()
    first, second = sorted(
        inputs, key=lambda x: abs(student([x])["loss_cls"] - losses["loss_meta_learning_train"])
    )
    expected = 0
    for record in (first, second):
        gradients = torch.autograd.grad(student([record])["loss_cls"], list(student.parameters()))
        expected = expected + gradients[-1]
        for parameter, gradient in zip(student.parameters(), gradients):
            parameter.data -= 0.1 * gradient
    torch.testing.assert_close(student.head.bias.grad, expected)


def test_ddaigs_networks_each_have_their_own_loss():
    model = learner("ddaig")

    def owners(part):
        names = reached(model(images([0, 1, 2]))[f"loss_adversarial_images_{part}"], model)
        return {"student" if name.startswith("student") else name.split(".")[3] for name in names}

    assert [owners(part) for part in ("fooling", "discriminator", "task")] == [
        {"generator"},
        {"discriminator"},
        {"generator"},
    ]
    model.progress = 0.5
    assert owners("task") == {"generator", "student"}


def test_dual_attention():
    spatial, channel, attended = dual_attention(torch.tensor([[[[1.0, 0]], [[0, 0]]]]))
    own = math.e / (1 + math.e)
    for attention in (spatial, channel):
        assert attention.exp().flatten().tolist() == pytest.approx([own, 1 - own, 0.5, 0.5])
    assert attended.flatten().tolist() == pytest.approx([own, 0, own, 0.5, 0.5, 0, 0, 0])


def test_generated_images_train_generator_and_model_apart():
    model = learner("seg_sfda", file=CAMVID)
    term = model.objective.losses["generated_distillation"]
    losses = term(Step(model, images([0, 1], labeled=False)))
    assert all(".generator." in name for name in reached(losses["generator"], model))
    assert {name.split(".")[0] for name in reached(losses["model"], model)} == {"student"}


def test_stylize_takes_the_styles_colour(tmp_path):
    maps = adain(torch.tensor([[[[0.0, 2]]]]), torch.tensor([5.0, 3]).view(1, 2, 1, 1, 1))
    assert maps.flatten().tolist() == pytest.approx([2, 8], abs=1e-4)
    view = Stylize(p=1, steps=25, pretrained=False)
    red = torch.rand(3, 33, 35) * 0.1 + torch.tensor([0.8, 0.1, 0.1])[:, None, None]
    view.prepare(lambda: [red])
    styled = view(red.flip(0))
    assert styled.shape == red.shape and styled[0].mean() > styled[2].mean() + 0.2
