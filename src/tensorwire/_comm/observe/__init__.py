"""Seeing what a job does: its counters, its waits and its trace.

In a rank, `observer` serves `report` and feeds `recording`. Outside, `survey` collects the reports
for `deadlock` and `slowness`, and `timeline` turns the recordings into a trace.
"""
