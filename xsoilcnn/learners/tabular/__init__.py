"""Families that read a table of centre values and window means."""
