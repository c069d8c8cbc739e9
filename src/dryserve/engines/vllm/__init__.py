"""vLLM's scheduling rules."""
