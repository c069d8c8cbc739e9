"""What traffic looks like before any simulation, and workloads that match a live server."""
