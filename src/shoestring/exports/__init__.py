"""Writing a trained model out, with one file to a format."""
