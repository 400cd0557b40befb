"""Nearest-item search over the item tower's vectors."""
