"""What several features need, and that knows none of them."""
