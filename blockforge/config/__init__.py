"""From what users write to a spec: files, hosts, presets and diagnostics."""
