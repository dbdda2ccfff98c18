"""Expert parallelism: each layer's experts stay on their ranks, and the tokens travel to them.

`setup.py` wraps each experts module. One call of it then goes through these files:

    call.py         one call, forward or backward: decides whether its tokens can travel
    meeting.py      finds the ranks that are at the same call
    dispatch.py     runs the exchange on all ranks, also on those that only lend their experts
    routes.py       which token goes to which rank, in waves of bounded size
    exchange.py     the all-to-alls of each wave, and the work between them
    layer.py        the model's own experts, computing with one rank's weights
    own_experts.py  those weights, gathered from the ranks that share them

An owner keeps nothing between forward and backward. Backward sends the tokens again, with their gradients, and the
owner recomputes. So a rank's memory does not depend on the routing, and each exchange stands alone.
"""
