"""Nightly scoring."""
