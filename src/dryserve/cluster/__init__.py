"""Replicas and their router on one virtual clock."""
