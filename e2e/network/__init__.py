"""Nodes on separate hosts, behind NATs and firewalls that the tests make."""
