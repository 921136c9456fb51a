"""Finding the left and the right lung in a chest CT."""
