"""A snapshot as one HTML page that opens offline."""

from allocator._inspect.report.page import write_report

__all__ = ["write_report"]
