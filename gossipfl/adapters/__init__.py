"""A torch module, or NumPy arrays, seen as named tensors."""
