"""What runs inside an engine's environment. It is imported there as `dryserve_worker`, without the rest of dryserve."""
