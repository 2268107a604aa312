"""The way out when the survivors do not hold all that an unbroken run would have."""


class CannotHeal(BaseException):
    """The run must go back to its last checkpoint. No handler of the user's is to catch this."""
