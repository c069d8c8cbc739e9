"""Where tokens go among the ranks that hold experts, and what that costs."""
