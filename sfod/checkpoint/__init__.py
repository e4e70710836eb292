"""Weights, resume files and pretrained backbones."""
