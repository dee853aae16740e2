"""The kernel's boundary around a guest: resource limits, seccomp and Landlock.

The supervisor, which enforces what the kernel has no limit for, is here too.
"""
