"""The classifiers and density models of DualAdapt (Yao et al., WACV 2022)."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor, nn

from sfod.data.loader import Input
from sfod.errors import SfodError
from sfod.losses.adversarial import discrepancy
from sfod.losses.distributed import all_sum
from sfod.losses.needs import Need
from sfod.modeling.adapters.parts import backbone_of
from sfod.modeling.layers import Layer, Outputs, Predict
from sfod.modeling.meta_arch.step import Step
from sfod.registry import LAYERS


@LAYERS.register("local_classifiers")
class LocalClassifiers(Layer):
    """DualAdapt's local classifiers, trained by maximum classifier discrepancy.

    Each client trains its own classifier to disagree with the global one, except on images that
    resemble the source. The server trains the feature extractor to make the two agree, on mixups of
    source images that resemble that client's.

    Unlike in the paper, parameters are exchanged at every step, and each party's density model is a
    diagonal Gaussian mixture on the features, without PCA.

    Args:
        client: whose classifier is averaged with the global one to predict.
    """

    tasks, needs = ("classification",), (Need.OWN_SUPERVISION,)
    mixtures: Tensor  # [1 + clients, components, 2 D + 1]: means, variances and weight

    def __init__(
        self, model: Any, num_classes: int, clients: int, client: int = 0, trust: float = 1.0
    ) -> None:
        super().__init__()
        if not 0 <= client < clients:
            raise ValueError(f"client must be below {clients}, the number of targets")
        self.client, self.trust = client, trust
        heads = [copy.deepcopy(model.head) for _ in range(clients)]
        self.heads = nn.ModuleList(heads)
        for head in heads:  # equal classifiers would have no gradient to part them
            head.weight.data += torch.randn_like(head.weight) * head.weight.data.std() / 10
        size = (1 + clients, 2 * num_classes, 2 * model.head.in_features + 1)
        self.register_buffer("mixtures", torch.ones(size))

    def fit(self, features: dict[int, Tensor]) -> None:
        """Fit the mixtures of this process's parties (0 is the server), and gather the others'."""
        from sklearn.mixture import GaussianMixture  # slow to import

        mixtures = torch.zeros_like(self.mixtures)
        for party, rows in features.items():
            if len(rows) < 2:
                raise SfodError("Each of DualAdapt's parties needs at least two images.")
            count = min(mixtures.shape[1], len(rows))
            fitted = GaussianMixture(count, covariance_type="diag", reg_covar=1e-2, random_state=0)
            fitted.fit(rows.double().cpu().numpy())
            parts = (fitted.means_, fitted.covariances_, fitted.weights_[:, None])
            mixtures[party, :count] = torch.cat([rows.new_tensor(part) for part in parts], dim=1)
        self.mixtures.copy_(all_sum(mixtures))

    def likelihood(self, party: int, features: Tensor) -> Tensor:
        """[N]: log-likelihood under a party's mixture, scaled to span 0 to 1 within the batch."""
        used = self.mixtures[party][self.mixtures[party, :, -1] > 0]
        mean, variance, weight = used.split(features.shape[1], dim=1)
        distance = ((features.detach()[:, None] - mean).square() / variance + variance.log()).sum(2)
        scores = (weight[:, 0].log() - distance / 2).logsumexp(dim=1)
        return (scores - scores.min()) / (scores.max() - scores.min()).clamp(min=1e-6)

    def _server(self, step: Step) -> Tensor:
        run = step.source
        images = run.padded.tensor
        features = backbone_of(run.model)((images + images.roll(1, 0)) / 2)

        def fixed(head: Any) -> Tensor:
            return F.linear(features, head.weight.detach(), head.bias.detach()).float()

        gaps = [discrepancy(fixed(run.model.head), fixed(head)) for head in self.heads]
        return torch.stack(
            [self.likelihood(1 + i, features) * d for i, d in enumerate(gaps)]
        ).mean()

    def _client(self, step: Step) -> Tensor:
        with torch.no_grad():
            rows = step.student.rows(None)
        local = self.heads[max(comm.get_rank() - 1, 0)](rows.vectors).float()
        agreeing = F.cross_entropy(local, rows.logits.argmax(dim=1), reduction="none")
        trusted = self.trust * self.likelihood(0, rows.vectors)
        return (trusted * agreeing - discrepancy(rows.logits, local)).mean()

    def forward(self, step: Step) -> dict[str, Tensor]:
        zero, labels = self.mixtures.new_zeros(()), [record["label"] for record in step.labeled]
        return {
            "source": step.source.supervised(labels)["loss_cls"] if labels else zero,
            "server": self._server(step) if labels else zero,
            "client": self._client(step) if step.unlabeled else zero,
        }

    def predict(self, model: Any, predict: Predict, inputs: Sequence[Input]) -> Outputs:
        def average(head: nn.Module, given: tuple[Tensor], logits: Tensor) -> Tensor:
            both = torch.stack([logits, self.heads[self.client](given[0])])
            return both.softmax(dim=2).mean(dim=0).log()

        with model.head.register_forward_hook(average):
            return predict(inputs)
