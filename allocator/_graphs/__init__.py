"""The two ends of a capture, and pausing a pool together with its graphs."""
