"""Layers and optimisers that both models use."""
