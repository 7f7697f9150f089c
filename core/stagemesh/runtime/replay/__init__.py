"""Records conversations, and scores proposers on them."""
