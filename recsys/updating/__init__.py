"""Jobs that change a model without training."""
