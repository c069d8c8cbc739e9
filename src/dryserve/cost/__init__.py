"""What a step costs the GPU and the host."""
