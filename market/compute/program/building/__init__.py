"""Write programs as one writes PyTorch: tensors, their gradients, and the usual layers."""
