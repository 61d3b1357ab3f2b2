"""Reduce the events of a job to tables: time per step, matched collectives and late ranks."""
