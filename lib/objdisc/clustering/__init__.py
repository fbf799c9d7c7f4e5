"""From region embeddings to clusters, with numpy and Faiss."""
