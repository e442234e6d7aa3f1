"""Demonstrations, as Unity's `.demo` files. No torch."""
