"""Readers convert file formats to records. They do not depend on Lightning or on models."""
