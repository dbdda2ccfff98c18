"""Optimizers, learning-rate schedules, and the update of sharded weights."""
