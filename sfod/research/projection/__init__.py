"""Target projection: classify the nearest generated source feature."""
