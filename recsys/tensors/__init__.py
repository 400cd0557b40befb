"""Ragged arrays, hashing and joins, which know nothing of recommenders."""
