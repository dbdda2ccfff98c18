"""Measures the first steps, and then moves work to where it is fastest. The maths stays the same."""
