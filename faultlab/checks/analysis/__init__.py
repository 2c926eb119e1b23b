"""Reasoning about one launch that several checks share, such as who waited for whom and for how long."""
