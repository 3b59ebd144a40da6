"""What travels between workers: messages, tensors, pickles and errors."""
