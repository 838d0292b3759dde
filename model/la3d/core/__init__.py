"""The plain data types that every stage exchanges."""
