"""G-SFDA: cluster the target's neighbours, and freeze the source's units."""
