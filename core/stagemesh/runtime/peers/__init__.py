"""Other nodes: finding them, admitting them, and links to them."""
