"""Checks the files in deploy/, and runs real nodes from them."""
