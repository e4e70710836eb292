"""OVANet: one-vs-all heads that reject unknown classes. It needs the source images."""
