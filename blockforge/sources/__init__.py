"""Files: folders, the Hub, safetensors headers and atomic writes."""
