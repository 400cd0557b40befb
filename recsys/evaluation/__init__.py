"""Jobs that judge a model."""
