"""Where weights and gradients live, and how they get to where they are needed."""
