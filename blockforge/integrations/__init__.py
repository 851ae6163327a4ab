"""Blocks in other settings: inside mlx-lm models, and split over several processes."""
