"""Queues requests, runs them through the pipeline, and publishes their results."""
