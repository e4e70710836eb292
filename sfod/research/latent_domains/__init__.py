"""Latent domains: cluster the source by style, and align the clusters."""
