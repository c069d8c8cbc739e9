"""The typed scenario, and the launch command in it."""
