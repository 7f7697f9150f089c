"""Running a topology: its stages, here and at workers, and the ring of frames between them."""
