"""Ops that sample an image between its pixels."""
