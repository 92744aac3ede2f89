"""Finds what a code base uses and a Megatron-Core release lacks. It runs neither of them."""


class AuditError(Exception):
    """The audit cannot start. The message is for the user."""
