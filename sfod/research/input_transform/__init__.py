"""SLR with its learned input transformation, and the top stage frozen."""
