"""Makes sharded tensors behave as in one process: writes, proxies, gather-on-use and the patches of torch."""
