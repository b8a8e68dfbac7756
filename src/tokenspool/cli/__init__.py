"""The `tokenspool` command: one file for each subcommand, and the flags that they share."""
