"""Matching the cost model to the user's own hardware."""
