"""What every layer uses: plain values, errors, text, paths and the base of all settings."""
