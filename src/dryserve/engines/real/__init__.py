"""The unmodified schedulers, each in a process of its own."""
