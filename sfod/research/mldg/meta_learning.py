"""Meta-learning for domain generalisation (Li et al., AAAI 2018)."""

import torch
from torch import Tensor

from sfod.losses.needs import Need
from sfod.modeling.meta_arch.step import Step, Term
from sfod.registry import LOSSES
from sfod.research.shared.model_parts import restrict_gradient, task_loss


@LOSSES.register("meta_learning")
class MetaLearning(Term):
    """First-order MLDG (Li et al., AAAI 2018). Each step splits the domains into A and B:

    loss = L_A(θ) + beta · L_B(θ - inner_rate · ∇L_A(θ))
    """

    needs = (Need.DOMAINS, Need.OWN_SUPERVISION)

    def __init__(self, inner_rate: float = 0.001, beta: float = 1.0) -> None:
        super().__init__()
        self.inner_rate, self.beta = inner_rate, beta

    def forward(self, step: Step) -> dict[str, Tensor]:
        learner = step.learner
        domains = torch.tensor([record["domain"] for record in step.labeled]).unique()
        first = domains[torch.randperm(len(domains))][: int(torch.randint(1, len(domains), ()))]
        parameters = [p for p in learner.student.parameters() if p.requires_grad]

        def loss(inner: bool) -> Tensor:
            records = [record for record in step.labeled if (record["domain"] in first) == inner]
            run = learner.run(learner.student, records, learner.views)
            return restrict_gradient(task_loss(run, records), parameters)

        train, before = loss(True), [parameter.data for parameter in parameters]
        gradients = torch.autograd.grad(
            train, parameters, retain_graph=True, materialize_grads=True
        )
        for parameter, gradient in zip(parameters, gradients):
            parameter.data = parameter.data - self.inner_rate * gradient
        test = loss(False)
        for parameter, value in zip(parameters, before):
            parameter.data = value
        return {"train": train, "test": self.beta * test}
