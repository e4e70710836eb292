"""CORAL: equal feature means and covariances across the source domains."""
