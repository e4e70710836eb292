"""mDA: norm statistics for latent source domains, and entropy on the target."""
