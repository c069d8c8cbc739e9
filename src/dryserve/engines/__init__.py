"""The Engine seam, and the schedulers behind it."""
