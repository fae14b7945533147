"""The backend of `torch.compile`: graphs of ATen ops, cut into native segments and what PyTorch keeps."""
