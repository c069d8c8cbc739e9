"""What a collective costs, and the flows that it is made of."""
