"""The `wsi-assets` command: it parses, calls and prints."""
