"""Adaptation losses over `Rows`. They need PyTorch alone."""

from sfod.losses.adversarial import ClassifierDiscrepancy, scale_gradient
from sfod.losses.clustering import LocalStructure
from sfod.losses.confidence import (
    ClassDistribution,
    InformationEntropy,
    diversity,
    entropy,
    hard_likelihood_ratio,
    information_maximization,
    maximum_squares,
    soft_likelihood_ratio,
)
from sfod.losses.discrepancy import MMD, Coral
from sfod.losses.multi_domain import (
    CentroidAlignment,
    ConditionalAdversarial,
    DomainAdversarial,
    DomainCoral,
    DomainMMD,
)
from sfod.losses.needs import Need
from sfod.losses.open_set import OpenSet, one_vs_all, open_set_entropy
from sfod.losses.pseudo_label import (
    CentroidPseudoLabel,
    SoftPseudoLabel,
    generalized_cross_entropy,
    hard_pseudo_label,
)
from sfod.losses.restoration import FeatureRestoration, statistics_distance
from sfod.losses.rows import Loss, Rows
from sfod.losses.selective import SelectiveEntropy, SelectiveSelfTraining
from sfod.losses.self_training import BlendedPseudoLabel, ClasswisePseudoLabel, EasyHardPatches

__all__ = [
    "MMD",
    "BlendedPseudoLabel",
    "CentroidAlignment",
    "CentroidPseudoLabel",
    "ClassDistribution",
    "ClassifierDiscrepancy",
    "ClasswisePseudoLabel",
    "ConditionalAdversarial",
    "Coral",
    "DomainAdversarial",
    "DomainCoral",
    "DomainMMD",
    "EasyHardPatches",
    "FeatureRestoration",
    "InformationEntropy",
    "LocalStructure",
    "Loss",
    "Need",
    "OpenSet",
    "Rows",
    "SelectiveEntropy",
    "SelectiveSelfTraining",
    "SoftPseudoLabel",
    "diversity",
    "entropy",
    "generalized_cross_entropy",
    "hard_likelihood_ratio",
    "hard_pseudo_label",
    "information_maximization",
    "maximum_squares",
    "one_vs_all",
    "open_set_entropy",
    "scale_gradient",
    "soft_likelihood_ratio",
    "statistics_distance",
]
