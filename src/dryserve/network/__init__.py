"""What it takes to move bytes between GPUs."""
