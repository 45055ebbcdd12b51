"""Objects of any class, size and shape, from image tags."""
