"""The back end for an NVIDIA GPU."""
