"""Holding a device to the contracts: the case table, its runner, and the doctor."""
