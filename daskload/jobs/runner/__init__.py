"""Runs a job's tasks on any scheduler, with progress and receipts."""
