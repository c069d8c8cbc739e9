"""Predict what an LLM serving deployment will do with given traffic."""
