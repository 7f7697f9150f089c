"""A running node: the tasks, links and files around `decoding` and `placement`."""
