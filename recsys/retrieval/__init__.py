"""The towers and the other sources of candidates."""
