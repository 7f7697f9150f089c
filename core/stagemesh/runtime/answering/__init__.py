"""A request, from a frontend to its model's head and back."""
