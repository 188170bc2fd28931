"""Turns a checkpoint into files that stock libraries load."""
