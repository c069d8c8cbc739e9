"""Answers that take many simulations: sweeps, capacity, plans and remedies."""
