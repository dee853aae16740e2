"""The one path to a model, on which each request is admitted, traced and charged.

A prompt is fitted to the model's window here, and compacted if need be.
"""
