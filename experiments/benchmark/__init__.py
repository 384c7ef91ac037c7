"""Speed, accuracy and a whole model's costs, beside PyTorch's."""
