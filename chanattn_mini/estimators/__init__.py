"""The scikit-learn face of the two papers, and saved models."""
