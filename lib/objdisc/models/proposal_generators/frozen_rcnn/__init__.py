"""A two-stage detector with an anchor-free RPN, on the features of a frozen backbone."""
