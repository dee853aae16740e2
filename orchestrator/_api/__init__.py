"""The classes that programs use. This is the only package that chooses plug-ins for the core."""
