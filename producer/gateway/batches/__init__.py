"""OpenAI's Files and Batches, kept in Redis so that any gateway can serve and finish them."""
