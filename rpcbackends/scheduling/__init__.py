"""Threads, timers and waits."""
