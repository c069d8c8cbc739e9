"""What `dryserve net` reads, and running it open loop."""
