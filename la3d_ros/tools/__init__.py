"""Support for the demo, the measurements and the tests."""
