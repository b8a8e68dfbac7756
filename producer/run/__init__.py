"""`tokenspool run`: files of rows in, one line per row out, and a journal to resume from."""
