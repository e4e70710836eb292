"""Domain prototypes: the classifier reads an embedding of its batch's domain."""
