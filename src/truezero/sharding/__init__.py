"""Applies a plan to a model: checks it, builds its flats and hooks its units."""
