"""GPUs, nodes and models as data."""
