"""What a launch command amounts to on a given GPU: scheduler settings, pool size and cost."""
