"""How a model is sharded, as plain data: units, flats and their placements. Nothing here allocates or communicates."""
