"""PROPS: conditions become attention prefixes through sparsely selected rules."""
