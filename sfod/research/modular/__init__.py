"""Modular blocks: adapt only their mixtures, by information maximisation."""
