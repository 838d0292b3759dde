"""Dataset readers, curation and synthetic scenes."""
