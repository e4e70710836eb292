"""Generalize-then-Adapt: rounds of self-training on each class's top third."""
