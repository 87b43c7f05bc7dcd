"""Fits an exchange to a job, in the places where that would all-reduce."""
