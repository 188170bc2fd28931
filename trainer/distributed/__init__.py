"""Devices and ranks: starting them, joining them, and ending them together."""
