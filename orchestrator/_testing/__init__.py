"""The cassette, which records a model's replies and plays them back."""
