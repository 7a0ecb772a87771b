"""The xprops implementation of each benchmark case, with the default config."""
