"""Results as JSON Lines, CSV or Parquet."""
