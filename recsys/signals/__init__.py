"""What the blend and the rankers know of a user and an item, one group to a file."""
