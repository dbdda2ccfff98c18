"""Every patch of torch, and what a script gets when it touches a sharded parameter or its gradient."""
