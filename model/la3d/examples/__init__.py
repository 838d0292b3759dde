"""The demo's sample scene."""
