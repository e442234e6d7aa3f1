"""Recordings: Unity's `.demo` files, Minari datasets and plain arrays. No torch."""
