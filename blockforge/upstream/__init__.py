"""Models that the table lacks, read off their code in transformers or diffusers."""
