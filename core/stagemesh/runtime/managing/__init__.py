"""The operator's commands for a model store, which run alike here, at a node and at a member."""
