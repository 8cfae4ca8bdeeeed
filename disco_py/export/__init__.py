"""PyTorch graph -> TensorFlow graph -> a static site that runs the model in a browser."""
