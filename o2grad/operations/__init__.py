"""The operations of a tape, each beside the rule that makes it from an autograd node."""
