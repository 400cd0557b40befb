"""Jobs that make a model."""
