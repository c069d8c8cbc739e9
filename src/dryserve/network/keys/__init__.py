"""The keys of `network`, and which of them go together."""
