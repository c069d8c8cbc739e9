"""Links, and the routes over them."""
