"""Debug mode: red zones, poison and a quarantine, as a layer over the slow path."""
