"""BUFR: restore the source's feature histograms, freeing one block at a time."""
