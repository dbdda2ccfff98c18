"""How ranks talk: process groups, agreement, shared memory and quantised traffic."""
