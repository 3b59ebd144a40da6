"""One `<backend>.toml` for each backend that comes with known failures."""
