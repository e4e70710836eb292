"""DDAIG: also train on images changed to fool a domain classifier."""
