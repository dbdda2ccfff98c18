"""ZeRO itself: flat parameters, gradient shards, and when they are gathered and reduced."""
