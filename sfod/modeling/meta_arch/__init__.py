"""The meta-architectures. `mean_teacher.py` and `da_faster.py` are the place to start."""
