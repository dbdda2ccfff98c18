"""Long sequences: what is applied to a transformers model from outside, one file to a kind. `apply` is the way in."""
