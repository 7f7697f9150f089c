"""The models that this node was asked to serve: who heads each, and its life cycle there."""
