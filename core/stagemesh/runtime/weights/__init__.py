"""Models' blobs: the store, and getting them from a source or a peer."""
