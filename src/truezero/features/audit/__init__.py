"""Checks, on chosen steps of an unchanged script, that the run computes what it should. See docs/reference/audit.md."""
