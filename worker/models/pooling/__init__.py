"""Models that give a vector or a score for a whole text: embedding models and rerankers."""
