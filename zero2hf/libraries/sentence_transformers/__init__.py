"""sentence-transformers: modules in sequence, of which the first usually wraps a model of transformers."""
