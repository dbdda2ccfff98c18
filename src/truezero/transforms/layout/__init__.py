"""Applies a `TokenLayout` at the decoder: which tokens this rank computes."""
