"""The operations of a tape, each beside the rule that makes it from an autograd node.

`operation` has the interface, `table` lists the rules, and `generic` handles every other node.
"""
