"""Code that several papers use."""
