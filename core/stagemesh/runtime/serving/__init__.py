"""Running a model: its head, its workers, and the ring between them."""
