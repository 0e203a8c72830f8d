"""Decides where each tensor of a model goes. Nothing here changes the model."""
