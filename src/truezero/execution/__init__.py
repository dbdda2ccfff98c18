"""When things happen: the schedule of all-gathers and reductions, and the hooks of forward and backward."""
