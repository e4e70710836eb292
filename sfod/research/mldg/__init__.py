"""MLDG: a step on some source domains must also help the others."""
