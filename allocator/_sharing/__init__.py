"""Handing arrays to other processes. Nothing imports it until one is shared or received."""
