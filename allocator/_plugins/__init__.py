"""Plugins for pytest and IPython. Each tool imports only its own module."""
