"""DSBN's second stage: self-training on the target's branch, from the first's labels."""
