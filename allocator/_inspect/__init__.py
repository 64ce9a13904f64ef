"""Inspection: stats, history, snapshots and the report. It reads and never decides."""
