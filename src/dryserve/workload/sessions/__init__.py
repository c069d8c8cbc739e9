"""Readers of traces whose calls wait on one another."""
