"""The memory of a sharded model: flat parameters, their master and gradient shards, and how they are all-gathered."""
