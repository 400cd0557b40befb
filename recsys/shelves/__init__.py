"""What goes with an item, and who would take it: the counts, signals and networks behind `related` and `audience`."""
