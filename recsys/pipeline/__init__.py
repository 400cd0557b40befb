"""Queries to candidates to ranked lists: the one path that every interface uses."""
