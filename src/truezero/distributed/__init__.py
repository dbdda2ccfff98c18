"""Everything between ranks: the mesh, collectives, and the coordinator that decides which collectives run."""
