"""The stages after decoding: depth fusion, spatial filters and tracking."""
