"""BUFR: restore the source's feature histograms, unfreezing one block at a time."""
