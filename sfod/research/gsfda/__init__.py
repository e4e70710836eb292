"""G-SFDA: cluster the target's neighbours, and spare the units that the source uses."""
