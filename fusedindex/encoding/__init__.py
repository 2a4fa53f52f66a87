"""The trained model as plain arrays, and its application to features."""
