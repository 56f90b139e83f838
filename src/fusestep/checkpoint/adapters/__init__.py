"""Taking state from live objects, and checking saved state against them."""
