"""Bridges to other libraries. Each is imported only on request."""
