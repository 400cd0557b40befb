"""Files and DataFrames to typed tables: dialects, headers, times, roles and grades."""
