"""What follows a miss or a free: growing, giving memory back, recovery, and the error."""
