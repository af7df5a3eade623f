"""Reading files, folders and data frames in batches of rows, and writing them with forecasts."""
