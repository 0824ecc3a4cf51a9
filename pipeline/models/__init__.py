"""A language model and its vocabulary: loading them, and posing a pair to them."""
