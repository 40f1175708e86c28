"""The engine: a loss's graph as a tape, and the second-order sweep over that tape."""
