"""Images as embeddings for the decoder, by transformers' image processors and vision towers."""
