"""MMD: equal feature distributions across the source domains."""
