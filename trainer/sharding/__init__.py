"""Wrap policies give a plan of units; an engine applies the plan."""
