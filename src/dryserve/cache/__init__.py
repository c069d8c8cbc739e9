"""Prefix caches over runs of tokens."""
