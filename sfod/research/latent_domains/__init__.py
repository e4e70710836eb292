"""Latent domains: cluster the source by style, and hide the cluster."""
