"""Sequence parallelism: each rank of a group computes a slice of the tokens, and attention for some of the heads.

    input_ids (whole) -> embedding -> block -> ... -> block -> norm -> head -> loss (whole)
                                   `------ each rank has its slice -------'

`slices.py` is the token layout, which `transforms/layout/decoder.py` applies. The other files are about the group:

    setup, model, batches    one engine's group, and the two ways in which a script hands it a batch
    exchange, attention      the one collective, and the trade of tokens for heads
    random_draws             one random state for the group
    fused_heads              trl's and Liger's heads
    losses, other_models     Ulysses only: a loss is counted once, and a teacher sees whole sequences
    groups                   the process-wide state
"""
