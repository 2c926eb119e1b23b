"""Taps on stores, and on the connections that are made through them."""
