"""Tables in host memory: their placement, the row cache, and its replacement policy."""
