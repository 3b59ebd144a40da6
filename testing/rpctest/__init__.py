"""A pytest plugin that runs one test on many ranks."""
