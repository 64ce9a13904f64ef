"""What to give back, and when. Numbers go in and decisions come out."""
