"""The tensors that take the place of a model's streamed weights."""
