"""Changes to how a model computes, applied from outside: compilation, chunks, tiles, token layouts and experts."""
