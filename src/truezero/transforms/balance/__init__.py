"""`balance_tokens`: rows are computed on less busy ranks, and the decoder's outputs come back to their own.

Rows travel as the decoder's inputs. Their *host* calls its decoder on an ordinary padded batch, so no block, checkpoint
or compiled graph knows of other ranks.

    balancer.py     one call of the decoder: meets the other ranks, plans, sends the rows and runs them
    inputs.py       which of the call's arguments travel
    planner.py      which rank computes each row
    conditions.py   whether the ranks' decoders would compute a row alike, with tensor_digests.py
    computation.py  the decoder's call on other rows
    routes.py       the all-to-alls, there and back
    trip.py         the backward pass
    rehearsal.py    the proof that a row's result does not depend on the batch around it

No rank counts on another to come. Rows move only if all ranks are at the same call. Whenever one is missing later,
each computes its own batch again, as it would have without this package.
"""
