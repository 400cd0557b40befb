"""The public face: DataFrames in and out."""
