"""The two ends of a capture, launches, and pausing a pool together with its graphs."""
