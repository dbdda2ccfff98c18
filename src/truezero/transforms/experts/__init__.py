"""Expert parallelism: each layer's experts stay on their ranks, the *owners*, and the tokens travel to them.

`setup.py` wraps each experts module, which `layer.py` describes. One call of it then goes through these files:

    call.py           one call, forward or backward
    obstacles.py      whether its tokens can travel. If not, the rank gathers the layer and computes alone
    routes.py         which token goes to which owner, in waves of bounded size
    task.py           finds the ranks that are at the same call
    dispatch.py       runs the exchange on all ranks, also on those that only lend their experts
    shard_cache.py    an owner's weights, gathered from the ranks that own the same experts
    exchange.py       the all-to-alls of each wave
    local_experts.py  the work between them: the model's own experts, computing with an owner's weights

An owner keeps nothing between forward and backward. Backward sends the tokens again, with their gradients, and the
owner recomputes. So a rank's memory does not depend on the routing, and each exchange stands alone.
"""
