"""The packet model: store-and-forward switches, and the transports of RDMA."""
