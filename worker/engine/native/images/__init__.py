"""Images in prompts: their embeddings, made beside the batch, and their places in a step."""
