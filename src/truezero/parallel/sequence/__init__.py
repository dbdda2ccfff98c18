"""Sequence parallelism: each rank of a group computes a slice of the tokens, and attention for some of the heads.

The model's own code makes the masks and positions from the whole batch, so they are those of one process. Only the
hidden states are sliced:

    input_ids (whole) -> embedding -> block -> ... -> block -> norm -> head -> loss (whole)
                                   `------ each rank has its slice -------'

Every exchange is differentiable, with its transpose as its backward. So the gradients, summed over the ranks, are
those of the sum of the ranks' losses, whatever the script does with the outputs.
"""
